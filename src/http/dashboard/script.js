/**
 * @typedef {{name: string, weights_bytes: number, compute_bytes: number, kv_bytes: number,
 *   draft_bytes: number, free_bytes?: number}} Device
 * @typedef {{name: string, kv_used_bytes: number, kv_allocated_bytes: number, waiting_sequences: number,
 *   prefilled_tokens: number, generated_tokens: number, sequences: {state: string}[]}} Model
 * @typedef {{models: Model[], devices: Device[], cache: {enabled: boolean, used_bytes: number, cap_bytes: number}}} Ledger
 * @typedef {{model: string, time: number, reuse: string, usage: {prompt_tokens: number,
 *   completion_tokens: number, figures: {ttft_ms: number, mean_inter_token_ms: number}}}} Served
 * @typedef {{model: string, tokens: number, checkpoints: number, bytes: number}} Stored
 * @typedef {{time: number, used: number, allocated: number, prefilled: number, generated: number}} Sample
 */

const KEPT_SAMPLES = 120;
/** @type {Sample[]} */
const samples = [];
/** @type {{role: string, content: string}[]} */
const messages = [];
/** @type {AbortController | null} */
let replying = null;

/** @param {string} id */
const find = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * Strings become text nodes, so nothing that a model or a user wrote is ever markup.
 * @param {string} tag
 * @param {string} className
 * @param {(Node | string)[]} children
 */
function make(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @param {number} bytes */
function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} value */
const count = (value) => Math.round(value).toLocaleString("en");

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function call(path, options) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("key") ?? ""}` };
  const response = await fetch(path, { ...options, headers });
  find("unlock").hidden = response.status !== 401;
  find("main").hidden = response.status === 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/** @param {string[]} labels */
const legend = (labels) =>
  make("p", "legend", ...labels.map((label, at) => make("span", `ink-${at}`, label)));

/** @param {Device} device */
function drawDevice(device) {
  const parts = Object.entries({
    weights: device.weights_bytes,
    KV: device.kv_bytes,
    compute: device.compute_bytes,
    drafter: device.draft_bytes,
  });
  const total = parts.reduce((sum, [, bytes]) => sum + bytes, 0);
  const segments = parts.flatMap(([, bytes], at) => {
    const segment = make("span", `ink-${at}`);
    segment.style.flex = `${bytes} 0 0`;
    return bytes ? [segment] : [];
  });
  const free = device.free_bytes === undefined ? "" : `, ${size(device.free_bytes)} free`;
  return make(
    "div",
    "",
    make("p", "", `${device.name} `, make("span", "quiet", `${size(total)} taken${free}`)),
    make("div", "bar", ...segments),
    legend(parts.map(([name, bytes]) => `${name} ${size(bytes)}`)),
  );
}

/**
 * @param {string} id
 * @param {Record<string, number[]>} lines
 * @param {(value: number) => string} show
 */
function drawChart(id, lines, show) {
  const space = "http://www.w3.org/2000/svg";
  const top = Math.max(1, ...Object.values(lines).flat());
  const chart = document.createElementNS(space, "svg");
  chart.setAttribute("viewBox", `0 -0.03 ${Math.max(1, samples.length - 1)} 1.06`);
  chart.setAttribute("preserveAspectRatio", "none");
  Object.values(lines).forEach((values, at) => {
    const line = document.createElementNS(space, "polyline");
    line.setAttribute("class", `ink-${at}`);
    line.setAttribute(
      "points",
      values.map((value, x) => `${samples.length - values.length + x},${1 - value / top}`).join(" "),
    );
    chart.append(line);
  });
  const latest = Object.entries(lines).map(
    ([name, values]) => `${name} ${show(values.at(-1) ?? 0)}`,
  );
  find(id).replaceChildren(
    make("p", "legend", `0 to ${show(top)}, over the last ${samples.length} s`),
    chart,
    legend(latest),
  );
}

/**
 * @param {string} id
 * @param {string[]} columns
 * @param {string[][]} rows
 */
function drawTable(id, columns, rows) {
  /** @type {(tag: string, cells: string[]) => HTMLElement} */
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  const table = make("table", "", row("th", columns), ...rows.map((cells) => row("td", cells)));
  const shown = rows.length ? table : make("p", "quiet", "Nothing yet.");
  // Replacing an unchanged table would lose the reader's selection.
  if (!shown.isEqualNode(find(id).firstChild)) find(id).replaceChildren(shown);
}

/** @param {Ledger} ledger */
function drawLedger({ models, devices, cache }) {
  /** @param {(model: Model) => number} figure */
  const sum = (figure) => models.reduce((total, model) => total + figure(model), 0);
  const running = sum((model) => model.sequences.filter(({ state }) => state === "running").length);
  const names = models.map(({ name }) => name).join(", ") || "No model is loaded";
  find("status").textContent =
    `${names} · ${running} running, ${sum((model) => model.waiting_sequences)} waiting`;
  find("devices").replaceChildren(
    ...(devices.length ? devices.map(drawDevice) : [make("p", "quiet", "Nothing is loaded.")]),
  );
  find("cache").textContent = cache.enabled
    ? `${size(cache.used_bytes)} of ${size(cache.cap_bytes)} on disk`
    : "The disk cache is off.";

  samples.push({
    time: performance.now() / 1000,
    used: sum((model) => model.kv_used_bytes),
    allocated: sum((model) => model.kv_allocated_bytes),
    prefilled: sum((model) => model.prefilled_tokens),
    generated: sum((model) => model.generated_tokens),
  });
  samples.splice(0, samples.length - KEPT_SAMPLES);
  /** @param {"prefilled" | "generated"} key */
  const rates = (key) =>
    samples
      .slice(1)
      .map((now, at) => Math.max(0, now[key] - samples[at][key]) / (now.time - samples[at].time));
  drawChart(
    "kv",
    { allocated: samples.map(({ allocated }) => allocated), used: samples.map(({ used }) => used) },
    size,
  );
  drawChart("rates", { prefill: rates("prefilled"), generation: rates("generated") }, count);
}

/** @param {{requests: Served[], stored: Stored[]}} activity */
function drawActivity({ requests, stored }) {
  drawTable(
    "requests",
    ["Time", "Model", "Prompt", "Reply", "First token", "Tokens/s", "Cache"],
    requests.map(({ time, model, reuse, usage }) => [
      new Date(time * 1000).toLocaleTimeString(),
      model,
      count(usage.prompt_tokens),
      count(usage.completion_tokens),
      `${count(usage.figures.ttft_ms)} ms`,
      usage.completion_tokens > 1 ? count(1000 / usage.figures.mean_inter_token_ms) : "",
      reuse,
    ]),
  );
  drawTable(
    "stored",
    ["Size", "Tokens", "Checkpoints", "Model"],
    stored.map((held) => [
      size(held.bytes),
      count(held.tokens),
      count(held.checkpoints),
      held.model,
    ]),
  );
}

async function refresh() {
  try {
    drawLedger(await (await call("kv")).json());
    drawActivity(await (await call("activity")).json());
    if (!find("model").children.length) {
      /** @type {{data: {id: string}[]}} */
      const { data } = await (await call("v1/models")).json();
      find("model").append(...data.map(({ id }) => new Option(id, id)));
      find("model").hidden = data.length < 2;
    }
  } catch (error) {
    const isLocked = !find("unlock").hidden;
    find("status").textContent = isLocked
      ? sessionStorage.getItem("key")
        ? "That key is wrong."
        : ""
      : `No answer: ${error}`;
  }
  setTimeout(refresh, 1000);
}

/**
 * The chunks of a stream of server-sent events.
 * @param {Response} response
 */
async function* chunks(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part; (part = await reader?.read()) && !part.done;) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop() ?? "";
    yield* events
      .filter((event) => event.startsWith("data: {"))
      .map((event) => JSON.parse(event.slice(6)));
  }
}

/**
 * @param {string} content
 * @param {AbortSignal} signal
 */
async function answer(content, signal) {
  const [transcript, thought, said] = [
    find("transcript"),
    make("p", "quiet"),
    make("p", "assistant"),
  ];
  transcript.append(make("p", "user", content), thought, said);
  const turn = [...messages, { role: "user", content }];
  try {
    const body = JSON.stringify({ model: find("model").value, messages: turn, stream: true });
    for await (const chunk of chunks(
      await call("v1/chat/completions", { method: "POST", body, signal }),
    )) {
      if (chunk.error) throw new Error(chunk.error.message);
      thought.append(chunk.choices[0].delta.reasoning_content ?? "");
      said.append(chunk.choices[0].delta.content ?? "");
      transcript.scrollTop = transcript.scrollHeight;
    }
  } catch (error) {
    if (!signal.aborted) return transcript.append(make("p", "failure", String(error)));
  }
  messages.push({ role: "user", content }, { role: "assistant", content: said.textContent ?? "" });
}

find("chat").addEventListener("submit", async (event) => {
  event.preventDefault();
  const question = find("question").value.trim();
  if (replying || !question) return replying?.abort();
  [replying, find("question").value, find("send").textContent] = [
    new AbortController(),
    "",
    "Stop",
  ];
  await answer(question, replying.signal);
  [replying, find("send").textContent] = [null, "Send"];
});

find("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", find("key").value);
});

refresh();
