// How a conversation looks.

import { count, find, make, onButtons, show } from "./elements.js";
import { markdown } from "./markdown.js";

/**
 * @typedef {{text: string, images: string[], hasLostImages?: boolean}} Question
 * @typedef {{prompt_tokens: number, completion_tokens: number,
 *   prompt_tokens_details: {cached_tokens: number}, longwick: {mean_inter_token_ms: number}}} Usage
 * @typedef {object} Reply
 * @property {string} text
 * @property {string} reasoning
 * @property {string} [ending] The server's finish reason, or "stopped"; none if it broke off.
 * @property {Usage} [usage]
 * @typedef {{question: Question, reply: Reply}} Turn
 */

/** @type {Record<string, string>} */
const MARKS = {
  length: "Cut short by the limit on tokens.",
  stopped: "Stopped.",
  broken: "Broken off before its end.",
  lostImages: "The browser had no room to keep this message's images, so the model sees them no more.",
};

const transcript = find("transcript");

/** @param {Usage} usage */
function figures({ prompt_tokens, completion_tokens, prompt_tokens_details, longwick }) {
  const cached = `${count(prompt_tokens_details.cached_tokens)} of ${count(prompt_tokens)} prompt tokens cached`;
  const speed = longwick.mean_inter_token_ms
    ? ` at ${count(1000 / longwick.mean_inter_token_ms)} a second`
    : "";
  return `${cached} · ${count(completion_tokens)} generated${speed}`;
}

/**
 * @param {Reply} reply
 * @param {boolean} isWriting
 */
function replyParts({ text, reasoning, ending, usage }, isWriting) {
  const mark = !isWriting && MARKS[ending ?? "broken"];
  const summary = make("summary", {}, isWriting && !text ? "Reasoning…" : "Reasoning");
  return [
    reasoning && make("details", { class: "quiet" }, summary, make("p", {}, reasoning.trim())),
    make("div", { class: "assistant" }, ...markdown(text)),
    isWriting &&
      !text &&
      !reasoning &&
      make("p", { class: "quiet" }, "Waiting for the first token…"),
    mark && make("p", { class: "mark" }, mark),
    usage && make("p", { class: "figures quiet" }, figures(usage)),
  ].filter((part) => part instanceof Element);
}

/** @param {Turn} turn */
function drawTurn({ question, reply }) {
  const images = question.images.map((src) => make("img", { src, alt: "An image that you sent" }));
  const asked = make("div", { class: "user" }, ...images, make("p", {}, question.text));
  if (question.hasLostImages) asked.append(make("p", { class: "mark" }, MARKS.lostImages));
  return [asked, make("div", {}, ...replyParts(reply, false))];
}

/** @param {Turn[]} turns */
export function drawTranscript(turns) {
  transcript.ariaBusy = "false";
  show(transcript, ...turns.flatMap(drawTurn));
  transcript.scrollTop = transcript.scrollHeight;
}

/**
 * It is followed only if the reader has not scrolled away.
 * @param {Reply} reply
 * @param {boolean} isWriting
 */
export function drawLastReply(reply, isWriting) {
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  // A screen reader then waits for the whole reply.
  transcript.ariaBusy = `${isWriting}`;
  if (transcript.lastChild) show(transcript.lastChild, ...replyParts(reply, isWriting));
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

onButtons(transcript, async (button) => {
  await navigator.clipboard.writeText(
    button.closest(".code")?.querySelector("code")?.textContent ?? "",
  );
  button.textContent = "Copied";
});
