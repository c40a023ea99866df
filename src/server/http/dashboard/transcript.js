// How a conversation looks.

import { count, direction, find, make, onButtons, show } from "./elements.js";
import { markdown, read } from "./markdown.js";

/**
 * @typedef {{text: string, images: string[], hasLostImages?: boolean}} Question
 * @typedef {{prompt_tokens: number, completion_tokens: number,
 *   prompt_tokens_details: {cached_tokens: number}, longwick: {mean_inter_token_ms: number}}} Usage
 * @typedef {object} Reply
 * @property {string} text
 * @property {string} reasoning
 * @property {string} [ending] The server's finish reason, or "stopped"; none if it broke off.
 * @property {Usage} [usage]
 * @typedef {{question: Question, reply: Reply, earlier?: Reply[]}} Turn
 */

/** @type {Record<string, string>} */
const MARKS = {
  length: "Cut short by the limit on tokens.",
  stopped: "Stopped.",
  broken: "Broken off before its end.",
  lostImages: "The browser could not keep this message's images, so the model sees them no more.",
};

const transcript = find("transcript");
/** @type {WeakMap<Reply, {steps?: import("./markdown.js").Step[], length: number}>} */
const readings = new WeakMap();

/** @param {Usage} usage */
function figures({ prompt_tokens, completion_tokens, prompt_tokens_details, longwick }) {
  const cached = `${count(prompt_tokens_details.cached_tokens)} of ${count(prompt_tokens)} prompt tokens cached`;
  const speed = longwick.mean_inter_token_ms
    ? ` at ${count(1000 / longwick.mean_inter_token_ms)} a second`
    : "";
  return `${cached} · ${count(completion_tokens)} generated${speed}`;
}

/** @param {string} text */
const verbatim = (text) => make("p", { dir: direction(text) }, text);

/** @type {(kind: string, summary: string, text: string) => Element} */
const folded = (kind, summary, text) =>
  make("details", { class: `${kind} quiet` }, make("summary", {}, summary), verbatim(text));

/**
 * A reply that the server could not read is shown as it was written.
 * @param {Reply} reply
 */
function body(reply) {
  const steps = readings.get(reply)?.steps;
  return steps ? markdown(steps) : [verbatim(reply.text)];
}

/**
 * @param {Turn} turn
 * @param {boolean} isWriting
 */
function replyParts({ reply, earlier = [] }, isWriting) {
  const { text, reasoning, ending, usage } = reply;
  const mark = !isWriting && MARKS[ending ?? "broken"];
  const drawn = make("div", { class: "assistant" }, ...body(reply));
  const isChanged = drawn.textContent?.replace(/\s/g, "") !== text.replace(/\s/g, "");
  return [
    ...earlier.map((old) => folded("earlier", "An earlier reply", old.text || old.reasoning)),
    reasoning && folded("reasoning", isWriting && !text ? "Reasoning…" : "Reasoning", reasoning.trim()),
    drawn,
    isWriting && !text && !reasoning && make("p", { class: "quiet" }, "Waiting for the first token…"),
    mark && make("p", { class: "mark" }, mark),
    !isWriting && isChanged && folded("source", "As it was written", text),
    !isWriting && usage && make("p", { class: "figures quiet" }, figures(usage)),
  ].filter((part) => part instanceof Element);
}

/** @param {Turn} turn */
function drawTurn(turn) {
  const { question } = turn;
  const images = question.images.map((src) => make("img", { src, alt: "An image that you sent" }));
  const asked = make("div", { class: "user" }, ...images, verbatim(question.text));
  if (question.hasLostImages) asked.append(make("p", { class: "mark" }, MARKS.lostImages));
  return [asked, make("div", {}, ...replyParts(turn, false))];
}

/**
 * Has the server read the reply as it is now, unless it has. Without a server it stays plain text.
 * @param {Reply} reply
 */
export async function readReply(reply) {
  const { text } = reply;
  const known = readings.get(reply);
  if (!text || (known?.steps && known.length === text.length)) return;
  const steps = await read(text).catch(() => undefined);
  if (text.length >= (readings.get(reply)?.length ?? 0)) readings.set(reply, { steps, length: text.length });
}

/** @param {Turn[]} turns */
export function drawTranscript(turns) {
  transcript.ariaBusy = "false";
  show(transcript, ...turns.flatMap(drawTurn));
  transcript.scrollTop = transcript.scrollHeight;
}

/**
 * It is followed only if the reader has not scrolled away.
 * @param {Turn} turn
 * @param {boolean} isWriting
 */
export function drawLastReply(turn, isWriting) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  // A screen reader then waits for the whole reply.
  transcript.ariaBusy = `${isWriting}`;
  if (transcript.lastChild) show(transcript.lastChild, ...replyParts(turn, isWriting));
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

onButtons(transcript, async (button) => {
  await navigator.clipboard.writeText(
    button.closest(".code")?.querySelector("code")?.textContent ?? "",
  );
  button.textContent = "Copied";
});
