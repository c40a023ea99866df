// Keeps the panels up to date, and says whether the server answers and takes the key.

import { offerCatalogue } from "./catalogue.js";
import { noteAnswerOfServer, offerForChat } from "./chat.js";
import { followConversations } from "./conversations.js";
import { find, show } from "./elements.js";
import { drawMemory } from "./memory.js";
import { describeDelays, drawModels } from "./models.js";
import { drawActivity, drawCacheSize } from "./requests.js";
import { explain, Refusal, report, savedKey, saveKey } from "./server.js";
import { addSample, describeWork, drawHistory, drawPrefills } from "./speed.js";
import { drawSweep, offerForSweep } from "./sweep.js";

const PAUSE_MS = 1000;

/**
 * Why each report that is out of date could not be had.
 * @type {Map<string, string>}
 */
const problems = new Map();
/** @type {{delays: string[], work: string[]}} */
const state = { delays: [], work: [] };

function drawStatus() {
  const [problem] = problems.values();
  const summary = [...state.delays, ...state.work].join(" · ") || "No model is loaded.";
  const isLocked = !find("unlock").hidden;
  document.body.classList.toggle("stale", !!problem && !isLocked);
  show(find("status"), isLocked ? "" : (problem ?? summary));
  // The header has room for two lines.
  find("status").title = find("status").textContent ?? "";
  show(find("key-error"), (isLocked && problem) || "");
}

/** @param {boolean} isLocked */
function setLocked(isLocked) {
  if (find("unlock").hidden !== isLocked && find("main").hidden === isLocked) return;
  [find("unlock").hidden, find("main").hidden] = [!isLocked, isLocked];
  find(isLocked ? "key" : "question").focus({ preventScroll: true });
}

/**
 * Each report has a loop of its own, so that a slow one holds up no other.
 * @param {string} path
 * @param {(answer: any) => void} drawAnswer
 */
async function follow(path, drawAnswer) {
  for (;;) {
    const key = savedKey();
    const asked = Date.now();
    const { answer, error } = await report(path).then(
      (answer) => ({ answer, error: undefined }),
      (error) => ({ answer: undefined, error }),
    );
    // That was the verdict on an earlier key.
    if (key !== savedKey()) continue;
    // What went wrong while the server was away is out of date. The chat's text is still unsent.
    if (problems.delete(path) && answer) {
      ["models-error", "sweep-error", "cache-error"].forEach((id) => show(find(id)));
    }
    if (answer && path === "served") noteAnswerOfServer(asked);
    if (answer) {
      setLocked(false);
      drawAnswer(answer);
    } else if (error instanceof Refusal && error.status === 401) {
      setLocked(true);
      if (key) problems.set(path, "That is the wrong key.");
    } else {
      problems.set(path, explain(error));
    }
    drawStatus();
    await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
  }
}

find("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  saveKey(find("key").value);
  problems.clear();
  drawStatus();
});

follow("kv", ({ models, devices, cache }) => {
  state.work = describeWork(models);
  addSample(models);
  drawPrefills(models);
  drawMemory(devices, models);
  drawCacheSize(cache);
});
follow("served", ({ models }) => {
  state.delays = describeDelays(models);
  [drawModels, offerCatalogue, offerForChat, offerForSweep].forEach((draw) => draw(models));
});
follow("activity", (activity) => [drawActivity, followConversations].forEach((draw) => draw(activity)));
follow("sweep", drawSweep);
// Time passes whether the server answers or not.
setInterval(drawHistory, PAUSE_MS);
