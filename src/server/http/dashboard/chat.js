// The chat panel. Whatever goes wrong, what the user has written stays.

import { find, offer, onButtons, show } from "./elements.js";
import { keepOnly, keysOf, loadImages, storeImage } from "./image_store.js";
import { attachedImages, setImages } from "./images.js";
import { call, chunks, explain, isAbsence, Refusal } from "./server.js";
import { drawLastReply, drawTranscript, readReply } from "./transcript.js";

/** @import {Served} from "./models.js" */
/** @import {Question, Reply, Turn} from "./transcript.js" */

/** The server reads a reply's Markdown no more often while it is written. */
const READING_PAUSE_MS = 60;

const composer = find("question");
const system = find("system");
const model = find("model");
const saved = JSON.parse(sessionStorage.getItem("chat") ?? "{}");
let turns = await withImages(saved.turns ?? []);
/** The chat before this one, until this one has begun. */
let cleared = await withImages(saved.cleared ?? []);
/** The text in the composer came back from a send that failed. */
let hasFailedToSend = false;
let hasBeenShown = false;
/** Since when the chat has said that the server is away. */
let awaySince = Infinity;
/** @type {AbortController | undefined} */
let writing;
/** @type {Served[]} */
let models = [];

/** @param {Served[]} served */
export function offerForChat(served) {
  // Until now the panel was hidden, and could not scroll.
  if (!hasBeenShown) redraw();
  hasBeenShown = true;
  models = served.filter(({ generates }) => generates);
  const loaded = models.find(({ state }) => state === "loaded");
  offer(
    model,
    models.map(({ name }) => name),
    saved.model || loaded?.name,
  );
  drawButtons();
}

/** @param {number} asked When the question was sent that the server has answered. */
export function noteAnswerOfServer(asked) {
  if (awaySince > asked) return;
  complain("");
  if (!writing) redraw();
}

async function redraw() {
  const shown = turns;
  drawTranscript(shown);
  await Promise.all(shown.map(({ reply }) => readReply(reply)));
  if (turns === shown && !writing) drawTranscript(shown);
}

function drawButtons() {
  const focused = document.activeElement;
  // It keeps its place, so that a late click on it lands on no other button.
  find("stop").disabled = !writing;
  find("retry").hidden = !!writing || !(turns.length || hasFailedToSend);
  find("undo").hidden = !!turns.length || !cleared.length;
  find("attach").hidden = !models.some(({ name, sees }) => sees && name === model.value);
  if (focused instanceof HTMLButtonElement && (focused.hidden || focused.disabled)) composer.focus();
}

/**
 * @param {string} text
 * @param {boolean} isPassing It is over once the server answers again.
 */
function complain(text, isPassing = false) {
  show(find("chat-error"), text);
  awaySince = isPassing ? Date.now() : Infinity;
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
 * Draws the turn as its reply grows, for as long as that is being written.
 * @param {Turn} turn
 * @param {AbortController} own
 */
async function follow(turn, own) {
  while (writing === own) {
    await readReply(turn.reply);
    if (writing === own) drawLastReply(turn, true);
    await new Promise((resolve) => setTimeout(resolve, READING_PAUSE_MS));
  }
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
  const response = await call("v1/chat/completions", { body, signal });
  for await (const { choices, usage } of chunks(response)) {
    reply.text += choices[0]?.delta.content ?? "";
    reply.reasoning += choices[0]?.delta.reasoning_content ?? "";
    reply.ending = choices[0]?.finish_reason ?? reply.ending;
    reply.usage = usage ?? reply.usage;
  }
  if (!reply.ending) throw new Refusal("the stream ended early", 200);
}

/**
 * Returns false if nothing came of it, and the conversation is then as it was.
 * @param {Turn[]} history
 * @param {Question} question
 * @param {Reply[]} earlier The replies that this one is to replace.
 */
async function ask(history, question, earlier = []) {
  /** @type {Reply} */
  const reply = { text: "", reasoning: "" };
  const turn = { question, reply, earlier };
  const before = turns;
  const own = new AbortController();
  turns = [...history, turn];
  writing = own;
  hasFailedToSend = false;
  complain("");
  drawTranscript(turns);
  follow(turn, own);
  drawButtons();
  const failure = await receive(reply, own.signal).catch((error) => error);
  const problem = failure && !own.signal.aborted ? explain(failure) : "";
  await readReply(reply);
  // A new chat has begun meanwhile.
  if (writing !== own) return true;
  writing = undefined;
  if (own.signal.aborted) reply.ending ??= "stopped";
  drawLastReply(turn, false);
  const isRetry = history !== before;
  const isVoid = (!!problem || (isRetry && own.signal.aborted)) && !reply.text && !reply.reasoning;
  if (isVoid) drawTranscript((turns = before));
  drawButtons();
  complain(problem, !!problem && isAbsence(failure));
  if (!isVoid) remember();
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
  question.images.forEach(storeImage);
  hasFailedToSend = true;
  drawButtons();
}

function retry() {
  if (hasFailedToSend || !turns.length) return send();
  const { question, reply, earlier = [] } = turns[turns.length - 1];
  ask(turns.slice(0, -1), question, reply.text || reply.reasoning ? [...earlier, reply] : earlier);
}

/** @param {Turn[]} others */
function switchTo(others) {
  writing?.abort();
  turns = others;
  writing = undefined;
  hasFailedToSend = false;
  complain("");
  redraw();
  drawButtons();
  composer.focus();
}

function remember() {
  /** @param {Turn} turn */
  const withKeys = (turn) => ({ ...turn, question: { ...turn.question, images: keysOf(turn.question.images) } });
  const chat = {
    system: system.value,
    draft: composer.value,
    model: model.value,
    turns: turns.map(withKeys),
    cleared: turns.length ? [] : cleared.map(withKeys),
    images: keysOf(attachedImages()),
  };
  sessionStorage.setItem("chat", JSON.stringify(chat));
  const reachable = turns.length ? turns : cleared;
  keepOnly([...attachedImages(), ...reachable.flatMap(({ question }) => question.images)]);
}

/** @param {Turn[]} remembered Their images are keys. */
async function withImages(remembered) {
  for (const { question } of remembered) {
    const images = await loadImages(question.images);
    question.hasLostImages ||= images.length < question.images.length;
    question.images = images;
  }
  return remembered;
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
onButtons(find("retry"), retry);
onButtons(find("new-chat"), () => {
  if (turns.length) cleared = turns;
  switchTo([]);
});
onButtons(find("undo"), () => switchTo(cleared));
model.addEventListener("change", drawButtons);
// A browser may discard a hidden tab without another event.
document.addEventListener("visibilitychange", remember);
addEventListener("pagehide", remember);

system.value = saved.system ?? "";
composer.value = saved.draft ?? "";
setImages(await loadImages(saved.images ?? []));
if (attachedImages().length < (saved.images?.length ?? 0)) {
  complain("The browser could not keep the images that you had not sent yet.");
}
