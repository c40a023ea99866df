// The panels of the latest requests and of the prompt cache.

import { count, duration, find, make, show, size, table } from "./elements.js";

/**
 * @typedef {{order: number, time: number, model: string | null, load_ms: number}} Ended
 * @typedef {{prompt_tokens: number, completion_tokens: number, draft_tokens: number, draft_tokens_accepted: number,
 *   figures: {queue_ms: number, ttft_ms: number, mean_inter_token_ms: number}}} Usage
 * @typedef {Ended & {reuse: string, usage: Usage}} Answered
 * @typedef {Ended & {code: string, message: string}} Failed
 * @typedef {{model: string, tokens: number, bytes: number, idle_seconds: number}} Stored
 * @typedef {{requests: Answered[], failures: Failed[], stored: Stored[], saved: {tokens: number, ms: number | null}}} Activity
 */

const COLUMNS = [
  "Time",
  "Model",
  "Load",
  "Queue",
  "First token",
  "Prompt",
  "Reply",
  "Tokens/s",
  "Outcome",
];

/** @param {Answered} request */
function figuresOf({ reuse, usage }) {
  const { queue_ms, ttft_ms, mean_inter_token_ms } = usage.figures;
  const drafts = `; ${count(usage.draft_tokens_accepted)} of ${count(usage.draft_tokens)} drafted tokens kept`;
  return [
    duration(queue_ms),
    duration(ttft_ms),
    count(usage.prompt_tokens),
    count(usage.completion_tokens),
    mean_inter_token_ms ? count(1000 / mean_inter_token_ms) : "",
    reuse + (usage.draft_tokens ? drafts : ""),
  ];
}

/** @param {Answered | Failed} request */
function row(request) {
  const rest =
    "usage" in request
      ? figuresOf(request)
      : [
          "",
          "",
          "",
          "",
          "",
          make("span", { class: "failure" }, `${request.code}: ${request.message}`),
        ];
  const load = request.load_ms < 5 ? "" : duration(request.load_ms);
  return [new Date(request.time * 1000).toLocaleTimeString(), request.model ?? "", load, ...rest];
}

/** @param {Activity["saved"]} saved */
function describeSavings({ tokens, ms }) {
  if (!tokens) return "No prompt has been reused since the server started.";
  const time = ms === null ? "" : `, which saved about ${duration(ms)}`;
  return `${count(tokens)} tokens have been reused since the server started${time}.`;
}

/** @param {Activity} activity */
export function drawActivity({ requests, failures, stored, saved }) {
  const latest = [...requests, ...failures].sort((a, b) => b.order - a.order);
  show(find("requests"), table(COLUMNS, latest.map(row)));
  show(find("saved"), describeSavings(saved));
  const rows = stored.map(({ model, tokens, bytes }) => [model, count(tokens), size(bytes)]);
  show(find("stored"), table(["Model", "Tokens", "Size"], rows));
}

/** @param {{enabled: boolean, used_bytes: number, cap_bytes: number, written_bytes: number}} cache */
export function drawCacheSize({ enabled, used_bytes, cap_bytes, written_bytes }) {
  show(
    find("cache"),
    enabled
      ? `It takes ${size(used_bytes)} of ${size(cap_bytes)} on disk, where it has written ${size(written_bytes)} in all.`
      : "The disk cache is off.",
  );
}
