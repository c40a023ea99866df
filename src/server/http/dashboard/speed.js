// What the models are doing now, and the charts of their last minutes.

import { BYTES, COUNTS, drawChart } from "./chart.js";
import { count, find, make, show } from "./elements.js";

/**
 * @import {Point} from "./chart.js"
 * @typedef {{name: string, kv_used_bytes: number, kv_allocated_bytes: number, waiting_sequences: number,
 *   prefilled_tokens: number, generated_tokens: number, sequences: {state: string}[],
 *   prefills: {tokens: number, prompt_tokens: number}[]}} Loaded
 * @typedef {{time: number, models: Loaded[]}} Sample
 */

const MINUTE = 60_000;
const SPAN = 5 * MINUTE;
/** A tab in the background is seldom allowed to ask, and a server that is down says nothing. */
const LONGEST_STEP = 5000;
/** A prefill is counted a batch at a time, so a rate over one second would jump. */
const SAMPLES_PER_RATE = 3;

/** @type {Sample[]} */
let samples = [];

/** @type {(models: Loaded[], figure: (model: Loaded) => number) => number} */
const sum = (models, figure) => models.reduce((total, model) => total + figure(model), 0);

/** @param {Loaded[]} models */
export function describeWork(models) {
  if (!models.length) return [];
  const running = sum(
    models,
    ({ sequences }) => sequences.filter(({ state }) => state === "running").length,
  );
  const waiting = sum(models, (model) => model.waiting_sequences);
  return [`${models.map(({ name }) => name).join(", ")}: ${running} running, ${waiting} waiting`];
}

/** @param {Loaded[]} models */
export function drawPrefills(models) {
  const bars = models
    .flatMap(({ prefills }) => prefills)
    .map(({ tokens, prompt_tokens }) =>
      make(
        "label",
        {},
        make("progress", { value: tokens, max: prompt_tokens }),
        ` Reading a prompt: ${count(tokens)} of ${count(prompt_tokens)} tokens`,
      ),
    );
  show(find("prefills"), ...bars);
}

/** @param {Loaded[]} models */
export function addSample(models) {
  const time = Date.now();
  samples = [...samples.filter((sample) => sample.time < time), { time, models }];
}

/** @type {(key: "prefilled_tokens" | "generated_tokens") => Point[]} */
const rates = (key) =>
  samples.slice(1).map((now, at) => {
    const then = samples[Math.max(0, at + 1 - SAMPLES_PER_RATE)];
    // A model counts from zero each time that it is loaded.
    const tokens = sum(now.models, (model) =>
      Math.max(0, model[key] - (then.models.find(({ name }) => name === model.name) ?? model)[key]),
    );
    return [now.time, (1000 * tokens) / (now.time - then.time)];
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
    { name: "now", points: rates("prefilled_tokens") },
  ]);
  drawChart(find("decode-chart"), "Generated tokens a second", axis, COUNTS, [
    { name: "now", points: rates("generated_tokens") },
  ]);
  drawChart(find("kv-chart"), "KV memory", axis, BYTES, [
    { name: "allocated", points: totals("kv_allocated_bytes") },
    { name: "used", points: totals("kv_used_bytes") },
  ]);
}
