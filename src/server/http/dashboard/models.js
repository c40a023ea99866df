// The models panel: each one's state, with a button that loads or unloads it.

import { find, make, onButtons, show } from "./elements.js";
import { call, explain } from "./server.js";

/** @typedef {{name: string, state: string, requests: number, error: string | null, generates: boolean, sees: boolean}} Served */

/** @type {Record<string, string>} */
const ACTIONS = { unloaded: "Load", loaded: "Unload", failed: "Unload" };

/** @param {Served} model */
function drawModel({ name, state, error }) {
  // The button stays while it has nothing to do, so that the keyboard's focus does too.
  const action = ACTIONS[state] ?? (state === "unloading" ? "Unloading" : "Wait");
  const button = {
    value: name,
    "aria-label": `${action} ${name}`,
    "aria-disabled": `${!ACTIONS[state]}`,
  };
  return make(
    "li",
    { class: "row" },
    make("span", { class: "name" }, name),
    make("span", { class: error ? "failure" : "quiet" }, error ? `${state}: ${error}` : state),
    make("button", button, action),
  );
}

/** @param {Served[]} models */
export const drawModels = (models) =>
  show(find("models"), make("ul", {}, ...models.map(drawModel)));

/**
 * Those that cannot answer just now.
 * @param {Served[]} models
 */
export const describeDelays = (models) =>
  models
    .filter(({ state }) => !["loaded", "unloaded"].includes(state))
    .map(({ name, state, requests }) => {
      const which = state === "unloading" ? "to finish or waiting" : "waiting";
      return `${name}: ${state}, ${requests} ${which}`;
    });

onButtons(find("models"), ({ value, textContent, ariaDisabled }) => {
  if (ariaDisabled === "true") return;
  show(find("models-error"));
  // This is how Ollama's clients load and unload.
  const body = { model: value, keep_alive: textContent === "Unload" ? 0 : undefined };
  call("api/generate", { body }).catch((error) => show(find("models-error"), explain(error)));
});
