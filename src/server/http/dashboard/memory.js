// The memory panel: what longwick and other programs take of each device.

import { count, draw, find, legend, make, show, size } from "./elements.js";

/**
 * @typedef {{name: string, weights_bytes: number, compute_bytes: number, kv_bytes: number,
 *   draft_bytes: number, overhead_bytes: number, expert_cache_bytes: number, free_bytes?: number,
 *   capacity_bytes?: number}} Device
 * @typedef {{bytes: number, expert_bytes: number, lookups: number, hits: number, pays: boolean}} ExpertCache
 * @typedef {{name: string, kv_used_tokens: number, kv_budget_tokens: number, expert_cache: ExpertCache | null}} Model
 */

/** @param {Device} device */
function drawDevice(device) {
  const compute = device.compute_bytes + device.overhead_bytes;
  const experts = device.expert_cache_bytes;
  const own = device.weights_bytes + device.kv_bytes + compute + device.draft_bytes + experts;
  const capacity = device.capacity_bytes;
  // A model that is not responding cannot say.
  if (!capacity) return make("p", {}, `${device.name} ${size(own)}`);
  /** @type {[ink: string, name: string, bytes: number][]} */
  const parts = [
    ["ink-0", "weights", device.weights_bytes],
    ["ink-1", "KV", device.kv_bytes],
    ["ink-2", "compute", compute],
    ["ink-3", "drafter", device.draft_bytes],
    ["ink-4", "cached experts", experts],
    // The system counts mapped weights as free, so on the CPU this is the least that others take.
    ["ink-other", "other programs", capacity - own - (device.free_bytes ?? 0)],
  ];
  const present = parts.filter(([, , bytes]) => bytes > 0);
  let start = 0;
  const segments = present.map(([ink, , bytes]) => {
    const [x, width] = [start, (100 * bytes) / capacity];
    start += width;
    return draw("rect", { class: ink, x: `${x}%`, width: `${width}%`, height: "100%" });
  });
  return make(
    "div",
    { class: "device" },
    make(
      "p",
      {},
      `${device.name} `,
      make("span", { class: "quiet" }, `${size(own)} of ${size(capacity)}, and ${size(device.free_bytes ?? 0)} free`),
    ),
    draw("svg", { class: "bar", "aria-hidden": "true" }, ...segments),
    legend(present.map(([ink, name, bytes]) => [ink, `${name} ${size(bytes)}`])),
  );
}

/** @param {Model} model */
function describeTokens({ name, kv_used_tokens: held, kv_budget_tokens: budget }) {
  return make("p", { class: "tokens" }, `${name} holds ${count(held)} tokens of its budget of ${count(budget)}.`);
}

/** @param {Model} model */
function describeExperts({ name, expert_cache: cache }) {
  if (!cache) return [];
  const held = `${name} has ${size(cache.bytes)} on the GPU for its ${size(cache.expert_bytes)} of experts.`;
  const share = Math.round((100 * cache.hits) / cache.lookups);
  const hits = cache.lookups ? ` Since it was loaded, ${share}% of lookups have hit.` : "";
  const verdict = cache.pays ? "" : " Replies do without this cache, which is slower here.";
  return [make("p", { class: "quiet" }, held + hits + verdict)];
}

/**
 * @param {Device[]} devices
 * @param {Model[]} models
 */
export function drawMemory(devices, models) {
  const nothing = make("p", { class: "quiet" }, "No model is loaded.");
  const drawn = devices.length ? devices.map(drawDevice) : [nothing];
  show(find("devices"), ...drawn, ...models.map(describeTokens), ...models.flatMap(describeExperts));
}
