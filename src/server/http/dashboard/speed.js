// What the models are doing now, and the charts of their last minutes.

import { BYTES, COUNTS, drawChart } from "./chart.js";
import { count, find, make, show } from "./elements.js";

/**
 * @import {Point} from "./chart.js"
 * @typedef {{name: string, kv_used_bytes: number, kv_allocated_bytes: number, waiting_sequences: number,
 *   requests: number, allocated_slots: number, prefilled_tokens: number, prefill_ms: number,
 *   generated_tokens: number, decode_ms: number, sequences: {state: string}[], prefills: Prefill[]}} Loaded
 * @typedef {{tokens: number, prompt_tokens: number, tokens_per_second: number, is_waiting: boolean}} Prefill
 * @typedef {{time: number, models: Loaded[]}} Sample
 */

const MINUTE = 60_000;
const SPAN = 5 * MINUTE;
/** A tab in the background is seldom allowed to ask, and a server that is down says nothing. */
const LONGEST_STEP = 5000;

/** @type {Sample[]} */
let samples = [];

/** @type {<T>(items: T[], figure: (item: T) => number) => number} */
const sum = (items, figure) => items.reduce((total, item) => total + figure(item), 0);

/** @param {Loaded} model */
function loadOf({ sequences, prefills, requests, waiting_sequences, allocated_slots }) {
  // A model that only embeds has no slots, and takes its requests in turns.
  if (!allocated_slots) return { running: requests, waiting: 0 };
  const behind = prefills.filter(({ is_waiting }) => is_waiting).length;
  const running = sequences.filter(({ state }) => state === "running").length - behind;
  // The model has not yet seen a request that came during its step.
  return { running, waiting: Math.max(waiting_sequences + behind, requests - running) };
}

/** @param {Loaded[]} models */
export function describeWork(models) {
  if (!models.length) return [];
  const loads = models.map(loadOf);
  const running = sum(loads, (load) => load.running);
  const waiting = sum(loads, (load) => load.waiting);
  return [`${models.map(({ name }) => name).join(", ")}: ${running} running, ${waiting} waiting`];
}

/** @param {Prefill} prefill */
function drawPrefill({ tokens, prompt_tokens, tokens_per_second, is_waiting }) {
  const rate = tokens_per_second ? `, at ${count(tokens_per_second)} a second` : "";
  return make(
    "label",
    {},
    make("progress", { value: tokens, max: prompt_tokens }),
    ` Reading a prompt: ${count(tokens)} of ${count(prompt_tokens)} tokens`,
    is_waiting ? "; waiting for other prompts" : rate,
  );
}

/** @param {Loaded[]} models */
export function drawPrefills(models) {
  const prefills = models.flatMap((model) => model.prefills);
  show(find("prefills"), ...prefills.map(drawPrefill));
  find("reading").hidden = !prefills.length;
  find("reading").setAttribute("max", `${sum(prefills, (prefill) => prefill.prompt_tokens)}`);
  find("reading").setAttribute("value", `${sum(prefills, (prefill) => prefill.tokens)}`);
}

/** @param {Loaded[]} models */
export function addSample(models) {
  const time = Date.now();
  samples = [...samples.filter((sample) => sample.time < time), { time, models }];
}

/**
 * The tokens of the steps that have ended between two samples, over the time of those steps.
 * @type {(tokens: number, ms: number) => number}
 */
const rateOf = (tokens, ms) => (tokens > 0 && ms > 0 ? (1000 * tokens) / ms : 0);

/**
 * A step may last for several samples, and its prompts then keep the rate that they have had.
 * @type {(now: Loaded, then: Loaded) => number}
 */
const prefillRate = (now, then) =>
  rateOf(now.prefilled_tokens - then.prefilled_tokens, now.prefill_ms - then.prefill_ms) ||
  sum(now.prefills, (prefill) => (prefill.is_waiting ? 0 : prefill.tokens_per_second));

/** @type {(now: Loaded, then: Loaded) => number} */
const decodeRate = (now, then) => rateOf(now.generated_tokens - then.generated_tokens, now.decode_ms - then.decode_ms);

/** @type {(rate: (now: Loaded, then: Loaded) => number) => Point[]} */
const rates = (rate) =>
  samples.slice(1).map(({ time, models }, at) => {
    /** @param {Loaded} model */
    const before = (model) => samples[at].models.find(({ name }) => name === model.name) ?? model;
    return [time, sum(models, (model) => rate(model, before(model)))];
  });

/** @type {(key: "kv_used_bytes" | "kv_allocated_bytes") => Point[]} */
const totals = (key) =>
  samples.map(({ time, models }) => [time, sum(models, (model) => model[key])]);

export function drawHistory() {
  const to = Date.now();
  samples = samples.filter(({ time }) => time >= to - SPAN);
  /** @type {import("./chart.js").Axis} */
  const axis = {
    from: to - SPAN,
    to,
    ticks: Array.from(
      { length: SPAN / MINUTE },
      (_, back) => (Math.floor(to / MINUTE) - back) * MINUTE,
    ),
    label: (time) => new Date(time).toTimeString().slice(0, "12:34".length),
    longestStep: LONGEST_STEP,
  };
  drawChart(find("prefill-chart"), "Prompt tokens a second", axis, COUNTS, [
    { name: "now", points: rates(prefillRate) },
  ]);
  drawChart(find("decode-chart"), "Generated tokens a second", axis, COUNTS, [
    { name: "now", points: rates(decodeRate) },
  ]);
  drawChart(find("kv-chart"), "KV memory", axis, BYTES, [
    { name: "allocated", points: totals("kv_allocated_bytes") },
    { name: "used", points: totals("kv_used_bytes") },
  ]);
}
