// The sweep panel. The sweep runs on the server, so it outlasts the page.

import { COUNTS, drawChart } from "./chart.js";
import { count, find, offer, show, size, table } from "./elements.js";
import { call, explain } from "./server.js";

/**
 * @typedef {{ctx_tokens: number, prefill_tps: number, gen_tps: number, kvcache_bytes: number}} Row
 * @typedef {{state: string, model: string, frontiers: number[], rows: Row[], error: string | null}} Sweep
 */

let isRunning = false;

/** @param {import("./models.js").Served[]} served */
export function offerForSweep(served) {
  const names = served.filter(({ generates }) => generates).map(({ name }) => name);
  offer(find("sweep-model"), names, served.find(({ state }) => state === "loaded")?.name);
}

/** @param {Sweep} sweep */
function describe({ state, model, frontiers, rows, error }) {
  if (state === "none") return "";
  if (state !== "running") return `The sweep of ${model} has ${state}${error ? `: ${error}` : "."}`;
  const next = frontiers[rows.length];
  if (!next) return `The sweep of ${model} is ${rows.length ? "ending" : "starting"}…`;
  return `Measuring ${model} at ${count(next)} tokens, step ${rows.length + 1} of ${frontiers.length}…`;
}

/** @param {Sweep} sweep */
export function drawSweep(sweep) {
  const { rows, frontiers } = sweep;
  isRunning = sweep.state === "running";
  show(find("sweep-button"), isRunning ? "Stop the sweep" : "Start the sweep");
  // Stopping does not depend on the form's fields.
  find("sweep-button").formNoValidate = isRunning;
  show(find("sweep-status"), describe(sweep));
  find("sweep-results").hidden = !rows.length;

  const to = frontiers.at(-1) ?? 1;
  const axis = {
    from: 0,
    to,
    ticks: [0, Math.round(to / 2), to],
    label: count,
    longestStep: Infinity,
  };
  /** @type {(key: "prefill_tps" | "gen_tps") => import("./chart.js").Line[]} */
  const lines = (key) => [
    { name: "deepest", points: rows.map((row) => [row.ctx_tokens, row[key]]) },
  ];
  drawChart(find("sweep-prefill"), "Prompt tokens a second", axis, COUNTS, lines("prefill_tps"));
  drawChart(find("sweep-decode"), "Generated tokens a second", axis, COUNTS, lines("gen_tps"));
  const cells = rows.map((row) => [
    count(row.ctx_tokens),
    count(row.prefill_tps),
    count(row.gen_tps),
    size(row.kvcache_bytes),
  ]);
  show(
    find("sweep-rows"),
    table(["Context", "Prompt tokens/s", "Generated tokens/s", "KV"], cells),
  );
}

find("sweep-button").addEventListener("click", (event) => {
  // The second click of a double one would stop what the first has started.
  if (event.detail > 1) event.preventDefault();
});
find("sweep").addEventListener("submit", async (event) => {
  event.preventDefault();
  show(find("sweep-error"));
  const body = { model: find("sweep-model").value, depth: find("sweep-depth").valueAsNumber };
  try {
    drawSweep(await (await call("sweep", isRunning ? { method: "DELETE" } : { body })).json());
  } catch (error) {
    show(find("sweep-error"), explain(error));
  }
});
