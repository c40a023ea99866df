// Draws the Markdown that the server has read. HTML in it stays text, and nothing in it is fetched.

import { direction, make } from "./elements.js";
import { call, PATIENCE_MS } from "./server.js";

/** @typedef {"close" | {text: string} | {open: [name: string, detail: string | null]}} Step */

/** What is nested deeper joins the element at this depth. */
const DEEPEST = 32;
const BLOCKS = "p, li, ul, ol, blockquote, table, h3, h4, h5, h6";

/**
 * @param {string} text
 * @returns {Promise<Step[]>}
 */
export async function read(text) {
  return (await call("markdown", { body: { text }, signal: AbortSignal.timeout(PATIENCE_MS) })).json();
}

/** @param {Step[]} steps */
export function markdown(steps) {
  const root = make("div", {});
  /** @type {{name: string, detail: string, content: Element}[]} */
  const open = [];
  const innermost = () => open.at(-1)?.content ?? root;
  for (const step of steps) {
    if (step === "close") {
      const closed = open.pop();
      if (closed && open.length < DEEPEST) innermost().append(finish(closed));
    } else if ("text" in step) {
      innermost().append(step.text);
    } else {
      const [name, detail] = step.open;
      const content = open.length < DEEPEST ? make(name, {}) : innermost();
      open.push({ name, detail: detail ?? "", content });
    }
  }
  for (const block of root.querySelectorAll(BLOCKS)) {
    block.setAttribute("dir", direction(block.textContent ?? ""));
  }
  root.normalize();
  return [...root.childNodes];
}

/** @param {{name: string, detail: string, content: Element}} closed */
function finish({ name, detail, content }) {
  const children = [...content.childNodes];
  switch (name) {
    case "pre":
      return code(detail, content.textContent ?? "");
    case "a":
      return link(detail, children);
    case "ol": {
      const digits = `${Number(detail) + children.length - 1}`.length;
      return make("ol", { start: detail, "data-digits": Math.min(digits, 5) }, ...children);
    }
    case "thead":
      return make("tr", {}, ...children.map((cell) => make("th", {}, ...cell.childNodes)));
    case "table":
      return make("div", { class: "grid", tabindex: 0 }, content);
    default:
      return content;
  }
}

/**
 * @param {string} language
 * @param {string} text
 */
function code(language, text) {
  // Only a page on localhost or HTTPS has a clipboard.
  const copy = isSecureContext ? [make("button", {}, "Copy")] : [];
  return make(
    "figure",
    { class: "code", dir: "ltr" },
    make("figcaption", {}, language, ...copy),
    make("pre", { tabindex: 0 }, make("code", {}, text.replace(/\n$/, ""))),
  );
}

/**
 * Any other address than a web page's is only shown.
 * @param {string} address
 * @param {Node[]} children
 */
function link(address, children) {
  if (!/^https?:\/\//i.test(address)) return make("span", {}, ...children, ` (${address})`);
  const attributes = { href: address, title: address, target: "_blank", rel: "noreferrer" };
  return make("a", attributes, ...(children.length ? children : [address]));
}
