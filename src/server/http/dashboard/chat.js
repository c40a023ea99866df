// The chat panel. Whatever goes wrong, what the user has written stays.

import { find, offer, onButtons, show } from "./elements.js";
import { attachedImages, setImages } from "./images.js";
import { call, chunks, explain, Refusal } from "./server.js";
import { drawLastReply, drawTranscript } from "./transcript.js";

/** @import {Served} from "./models.js" */
/** @import {Question, Reply, Turn} from "./transcript.js" */

const [composer, system, model] = [find("question"), find("system"), find("model")];
const saved = JSON.parse(sessionStorage.getItem("chat") ?? "{}");
/** @type {Turn[]} */
let turns = saved.turns ?? [];
/**
 * The chat before this one, until this one has begun.
 * @type {Turn[]}
 */
let cleared = [];
/** @type {AbortController | undefined} */
let writing;
/** @type {Served[]} */
let models = [];

/** @param {Served[]} served */
export function offerForChat(served) {
  // Until now the panel was hidden, and could not scroll.
  if (!models.length) drawTranscript(turns);
  models = served.filter(({ generates }) => generates);
  const loaded = models.find(({ state }) => state === "loaded");
  offer(
    model,
    models.map(({ name }) => name),
    saved.model || loaded?.name,
  );
  drawButtons();
}

function drawButtons() {
  const focused = document.activeElement;
  find("stop").hidden = !writing;
  find("retry").hidden = !!writing || !turns.length;
  find("undo").hidden = !!turns.length || !cleared.length;
  find("attach").hidden = !models.some(({ name, sees }) => sees && name === model.value);
  if (focused instanceof HTMLElement && focused.hidden) composer.focus();
}

/** @param {string} text */
function complain(text) {
  show(find("chat-error"), text);
  if (text) find("chat-error").scrollIntoView({ block: "nearest" });
}

/** @param {Turn} turn */
function messagesOf({ question: { text, images }, reply }) {
  const pictures = images.map((url) => ({ type: "image_url", image_url: { url } }));
  const asked = {
    role: "user",
    content: images.length ? [...pictures, { type: "text", text }] : text,
  };
  // With its reasoning, the reply is what the server has cached.
  const said = { role: "assistant", content: reply.text, reasoning_content: reply.reasoning };
  return reply.text ? [asked, said] : [asked];
}

/**
 * Fills in the last turn's reply.
 * @param {Reply} reply
 * @param {AbortSignal} signal
 */
async function receive(reply, signal) {
  const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
  const messages = [...opening, ...turns.flatMap(messagesOf)];
  const body = {
    model: model.value,
    messages,
    stream: true,
    stream_options: { include_usage: true },
  };
  let frame = 0;
  try {
    for await (const { choices, usage } of chunks(
      await call("v1/chat/completions", { body, signal }),
    )) {
      reply.text += choices[0]?.delta.content ?? "";
      reply.reasoning += choices[0]?.delta.reasoning_content ?? "";
      reply.ending = choices[0]?.finish_reason ?? reply.ending;
      reply.usage = usage ?? reply.usage;
      cancelAnimationFrame(frame);
      frame = requestAnimationFrame(() => drawLastReply(reply, true));
    }
  } finally {
    cancelAnimationFrame(frame);
  }
  if (!reply.ending) throw new Refusal("the stream ended early", 200);
}

/**
 * Returns false if nothing came of it, and the conversation is then as it was.
 * @param {Turn[]} history
 * @param {Question} question
 */
async function ask(history, question) {
  /** @type {Reply} */
  const reply = { text: "", reasoning: "" };
  const [before, own] = [turns, new AbortController()];
  [turns, writing] = [[...history, { question, reply }], own];
  complain("");
  drawTranscript(turns);
  drawLastReply(reply, true);
  drawButtons();
  const problem = await receive(reply, own.signal).then(
    () => "",
    (error) => (own.signal.aborted ? "" : explain(error)),
  );
  // A new chat has begun meanwhile.
  if (writing !== own) return true;
  writing = undefined;
  if (own.signal.aborted) reply.ending ??= "stopped";
  drawLastReply(reply, false);
  const isRetry = history !== before;
  const isVoid = (!!problem || (isRetry && own.signal.aborted)) && !reply.text && !reply.reasoning;
  if (isVoid) drawTranscript((turns = before));
  drawButtons();
  complain(problem);
  remember();
  return !isVoid;
}

async function send() {
  const question = { text: composer.value, images: attachedImages() };
  if (!question.text.trim() && !question.images.length) return;
  if (writing) return complain("Wait for this reply to end, or stop it. Your text is kept.");
  if (!models.length) return complain("This server has no model that chats.");
  composer.value = "";
  setImages([]);
  if (await ask(turns, question)) return;
  composer.value = [question.text, composer.value].filter(Boolean).join("\n");
  setImages([...question.images, ...attachedImages()]);
}

/** @param {Turn[]} others */
function switchTo(others) {
  writing?.abort();
  [turns, writing] = [others, undefined];
  complain("");
  drawTranscript(turns);
  drawButtons();
  composer.focus();
}

function remember() {
  const chat = { system: system.value, draft: composer.value, model: model.value };
  // A browser keeps only a few megabytes, which images soon fill.
  const plain = turns.map(({ question, reply }) => ({
    question: {
      text: question.text,
      images: [],
      hasLostImages: question.hasLostImages || question.images.length > 0,
    },
    reply,
  }));
  try {
    sessionStorage.setItem("chat", JSON.stringify({ ...chat, turns, images: attachedImages() }));
  } catch {
    sessionStorage.setItem("chat", JSON.stringify({ ...chat, turns: plain }));
  }
}

find("chat").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
composer.addEventListener("keydown", (event) => {
  // While an input method composes a word, Enter belongs to it.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
onButtons(find("stop"), () => writing?.abort());
onButtons(find("retry"), () => ask(turns.slice(0, -1), turns[turns.length - 1].question));
onButtons(find("new-chat"), () => {
  if (turns.length) cleared = turns;
  switchTo([]);
});
onButtons(find("undo"), () => switchTo(cleared));
model.addEventListener("change", drawButtons);
// A browser may discard a hidden tab without another event.
document.addEventListener("visibilitychange", remember);
addEventListener("pagehide", remember);

[system.value, composer.value] = [saved.system ?? "", saved.draft ?? ""];
setImages(saved.images ?? []);
