// The panels of the latest requests and of the prompt cache.

import { count, duration, find, make, show, size, table } from "./elements.js";

/**
 * @typedef {{order: number, time: number, model: string | null, load_ms: number, held_ms: number,
 *   held_by: "sweep" | "unload" | null}} Ended
 * @typedef {{prompt_tokens: number, completion_tokens: number, draft_tokens: number, draft_tokens_accepted: number,
 *   figures: {queue_ms: number, behind_prompts_ms: number, ttft_ms: number, mean_inter_token_ms: number,
 *   prefill_tokens: number, prefill_ms: number}}} Usage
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
  "Prompt tokens/s",
  "Reply",
  "Tokens/s",
  "Outcome",
];

/** A shorter wait is not worth a word. */
const NOTABLE_MS = 5;
const HOLDS = { sweep: "a sweep", unload: "its model to be unloaded" };

/** @type {(ms: number, cause: string) => string} */
const waited = (ms, cause) => (ms < NOTABLE_MS ? "" : `waited ${duration(ms)} for ${cause}; `);

/** @param {Ended} request */
const describeHold = ({ held_by, held_ms }) => (held_by ? waited(held_ms, HOLDS[held_by]) : "");

/** @param {Answered} request */
function figuresOf(request) {
  const { reuse, usage, held_ms } = request;
  const { queue_ms, behind_prompts_ms, ttft_ms, mean_inter_token_ms, prefill_tokens, prefill_ms } = usage.figures;
  const drafts = `; ${count(usage.draft_tokens_accepted)} of ${count(usage.draft_tokens)} drafted tokens kept`;
  const waits = describeHold(request) + waited(behind_prompts_ms, "other prompts to be read");
  return [
    duration(held_ms + Math.max(queue_ms, behind_prompts_ms)),
    duration(ttft_ms),
    count(usage.prompt_tokens),
    prefill_ms ? count((1000 * prefill_tokens) / prefill_ms) : "",
    count(usage.completion_tokens),
    mean_inter_token_ms ? count(1000 / mean_inter_token_ms) : "",
    waits + reuse + (usage.draft_tokens ? drafts : ""),
  ];
}

/** @param {Answered | Failed} request */
function row(request) {
  const load = request.load_ms < NOTABLE_MS ? "" : duration(request.load_ms);
  const start = [new Date(request.time * 1000).toTimeString().slice(0, "12:34:56".length), request.model ?? "", load];
  if ("usage" in request) return [...start, ...figuresOf(request)];
  const failure = make("span", { class: "failure" }, `${describeHold(request)}${request.code}: ${request.message}`);
  return [...start, ...Array(COLUMNS.length - start.length - 1).fill(""), failure];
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
