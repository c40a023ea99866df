// The panel that ranks the catalogue for this machine, and pulls a model.

import { count, find, make, onButtons, show, size, table } from "./elements.js";
import { call, chunks, explain, Refusal } from "./server.js";

/**
 * @typedef {{name: string, fits: boolean, ctx_size: number, estimated_tokens_per_second: number,
 *   download_bytes: number, tools: boolean, images: boolean}} Ranked
 */

const COLUMNS = ["Model", "Context", "Estimated tokens/s", "Download", "Can", "Action"];

const panel = /** @type {HTMLDetailsElement} */ (document.getElementById("get"));
/** @type {Ranked[]} */
let ranking = [];
/** @type {string[]} */
let served = [];
let hasOffered = false;
/** @type {AbortController | undefined} */
let pulling;

/** @param {import("./models.js").Served[]} models */
export function offerCatalogue(models) {
  served = models.map(({ name }) => name);
  if (!hasOffered && !models.some(({ generates }) => generates)) panel.open = true;
  hasOffered = true;
  if (ranking.length) drawRanking();
}

/** @param {Ranked} model */
function row({ name, ctx_size, estimated_tokens_per_second, download_bytes, tools, images }) {
  const button = { value: name, "aria-label": `Pull ${name}`, "aria-disabled": `${!!pulling}` };
  return [
    name,
    count(ctx_size),
    count(estimated_tokens_per_second),
    size(download_bytes),
    [tools && "call tools", images && "see images"].filter(Boolean).join(", "),
    served.includes(name) ? "Served" : make("button", button, "Pull"),
  ];
}

function drawRanking() {
  const advice = `With the memory that is free now, the first choice is ${ranking[0].name}.`;
  show(find("catalogue"), make("p", {}, advice), table(COLUMNS, ranking.map(row)));
}

async function rank() {
  try {
    /** @type {{models: Ranked[]}} */
    const { models } = await (await call("catalogue", {})).json();
    ranking = models.filter(({ fits }) => fits);
    if (ranking.length) drawRanking();
    else show(find("catalogue"), "No model of the catalogue fits in the memory that is free.");
  } catch (error) {
    show(find("pull-error"), explain(error));
  }
}

/**
 * @param {string} name
 * @param {AbortSignal} signal
 */
async function download(name, signal) {
  show(find("pull-progress"), `Asking for ${name}…`);
  for await (const { status, total, completed } of chunks(await call("api/pull", { body: { model: name }, signal }))) {
    if (status === "success") return;
    if (!total) continue;
    const text = completed < total ? `${size(completed)} of ${size(total)}` : "preparing it…";
    show(find("pull-progress"), make("progress", { value: completed, max: total }), ` ${name}: ${text}`);
  }
  throw new Refusal("the download ended early", 200);
}

/** @param {string} name */
async function pull(name) {
  const { signal } = (pulling = new AbortController());
  show(find("pull-error"));
  find("pull-stop").hidden = false;
  drawRanking();
  try {
    await download(name, signal);
    show(find("pull-progress"), `${name} is ready.`);
  } catch (error) {
    show(find("pull-progress"), `Pulling ${name} again goes on from where this stopped.`);
    if (!signal.aborted) show(find("pull-error"), explain(error));
  }
  pulling = undefined;
  find("pull-stop").hidden = true;
}

panel.addEventListener("toggle", () => panel.open && rank());
onButtons(find("catalogue"), ({ value }) => pulling || pull(value));
onButtons(find("pull-stop"), () => pulling?.abort());
