// The conversations that the prompt cache holds for this key, and what can be done with them.

import { count, duration, find, make, onButtons, show, size, table } from "./elements.js";
import { call, explain, report } from "./server.js";

/**
 * @typedef {{id: string, opening: string, tokens: number, bytes: number, idle_seconds: number, pinned: boolean}} Listed
 */

/** A long list would be slow to draw, and the command line has all of it. */
const MOST_ROWS = 100;
/** Listing reads the whole index, so an unchanged cache is listed only this often. */
const REFRESH_MS = 30_000;

/** What the cache held at the latest listing, and when that was. */
const latest = { holdings: "", time: 0 };

/** @param {Listed} conversation */
function row({ id, opening, tokens, bytes, idle_seconds, pinned }) {
  const name = opening || `Conversation ${id}`;
  /** @param {string} action */
  const button = (action) => make("button", { value: id, "aria-label": `${action} ${name}` }, action);
  const actions = make("span", { class: "row" }, button(pinned ? "Unpin" : "Pin"), button("Remove"));
  const idle = idle_seconds < 60 ? "Just now" : `${duration(idle_seconds * 1000)} ago`;
  return [name, count(tokens), size(bytes), idle, actions];
}

async function list() {
  /** @type {{conversations: Listed[]}} */
  const { conversations } = await report("cache");
  const rows = conversations.slice(0, MOST_ROWS).map(row);
  const more = conversations.length - rows.length;
  show(
    find("conversations"),
    table(["Opening words", "Tokens", "Size", "Last used", "Actions"], rows),
    more ? `There are ${count(more)} older ones, which \`longwick cache list --prompts\` shows.` : "",
  );
}

/** @param {{stored: {bytes: number}[]}} activity */
export function followConversations({ stored }) {
  const holdings = stored.map(({ bytes }) => bytes).join();
  if (holdings === latest.holdings && Date.now() < latest.time + REFRESH_MS) return;
  Object.assign(latest, { holdings, time: Date.now() });
  list().catch(() => (latest.time = 0));
}

/**
 * @param {string} path
 * @param {{method?: string, body?: object}} options
 * @param {(answer: any) => string} describe
 */
async function change(path, options, describe) {
  [find("cache-error"), find("cache-status")].forEach((message) => show(message));
  try {
    const answer = await (await call(path, options)).json();
    show(find("cache-status"), describe(answer));
    await list();
  } catch (error) {
    show(find("cache-error"), explain(error));
  }
}

onButtons(find("conversations"), ({ value, textContent }) => {
  if (textContent === "Remove") change(`cache/${value}`, { method: "DELETE" }, () => "It is removed.");
  else change(`cache/${value}/pin`, { method: textContent === "Pin" ? "PUT" : "DELETE" }, () => "");
});

find("expire").addEventListener("submit", (event) => {
  event.preventDefault();
  const path = `cache?unused_for=${find("expire-days").valueAsNumber}d`;
  change(path, { method: "DELETE" }, ({ removed }) => `Conversations removed: ${count(removed)}.`);
});

find("warm").addEventListener("click", () => find("warm-file").click());
find("warm-file").addEventListener("change", async () => {
  const [file] = find("warm-file").files ?? [];
  const body = await new Response(file).json().catch(() => undefined);
  find("warm-file").value = "";
  if (body) {
    change("cache/warm", { body }, (warmed) => `The cache has its ${count(warmed.prompt_tokens)} tokens.`);
  } else {
    show(find("cache-error"), `${file?.name} is not the JSON of a request.`);
  }
});
