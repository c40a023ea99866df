// The Markdown that models write. HTML in it stays text, and nothing in it is fetched.

import { make } from "./elements.js";

/**
 * Takes its block from the start of the lines, if one starts there.
 * @typedef {(lines: string[], depth: number) => Element | undefined} Reader
 */

/** What is nested deeper is shown as it was written. */
const DEEPEST = 8;
const FENCE = /^( *)(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^(#{1,6}) +(.*)/;
const ITEM = /^([ \t]*)([-*+]|\d{1,9}[.)]) +/;
const RULE = /^ *([-*_])( ?\1){2,80} *$/;
// The bounds keep a text of unmatched marks from taking quadratic time.
const SPAN = new RegExp(
  [
    // Other backslashes are likelier to be a path's or a formula's.
    /\\(?<escaped>[`_|]|(?<!\w.)\*)/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /(?<!\w)\*\*(?<strong>\S(?:.{0,999}?\S)??)\*\*(?![\w*])/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:[^*\n]{0,999}?[^\s*])??)\k<mark>(?!\w)/,
    /~~(?<struck>[^~\n]{1,999})~~/,
    /\[(?<link>[^\]\n]{1,300})\]\((?<address>https?:\/\/(?:[^\s()]|\(\w{0,99}\)){1,2000})\)/,
  ]
    .map(({ source }) => source)
    .join("|"),
  "g",
);

/** @param {string} text */
export const markdown = (text) => blocks(text.split(/\r?\n/), 0);

/**
 * @param {string[]} lines
 * @param {number} depth
 */
function blocks(lines, depth) {
  if (depth > DEEPEST) return [make("p", {}, lines.join("\n"))];
  const found = [];
  while (lines.length) {
    if (!lines[0].trim()) {
      lines.shift();
      continue;
    }
    let block;
    for (const read of [code, heading, rule, quote, list, grid]) block ??= read(lines, depth);
    found.push(block ?? paragraph(lines));
  }
  return found;
}

/**
 * @param {string[]} lines
 * @param {(line: string, at: number) => boolean} belongs
 */
function takeWhile(lines, belongs) {
  const end = lines.findIndex((line, at) => !belongs(line, at));
  return lines.splice(0, end < 0 ? lines.length : end);
}

/** @param {string} line */
const indentOf = (line) => line.search(/[^ \t]|$/);

/**
 * Every line loses the same, since code may depend on its indents.
 * @param {string[]} lines
 * @param {number} most
 */
function outdent(lines, most) {
  const indents = lines.filter((line) => line.trim()).map(indentOf);
  const common = indents.reduce((least, indent) => Math.min(least, indent), most);
  return lines.map((line) => line.slice(common));
}

/**
 * One that is still being written has no closing fence.
 * @type {Reader}
 */
function code(lines) {
  const [, indent, fence, language] = FENCE.exec(lines[0]) ?? [];
  if (!fence) return;
  lines.shift();
  const inside = takeWhile(
    lines,
    (line) => !line.trim().startsWith(fence) || new Set(line.trim()).size > 1,
  );
  lines.shift();
  // Only a page on localhost or HTTPS has a clipboard.
  const copy = isSecureContext ? [make("button", {}, "Copy")] : [];
  const text = make("code", {}, outdent(inside, indent.length).join("\n"));
  return make(
    "figure",
    { class: "code" },
    make("figcaption", {}, language.trim(), ...copy),
    make("pre", { tabindex: 0 }, text),
  );
}

/** @type {Reader} */
function heading(lines) {
  const [, marks, text] = HEADING.exec(lines[0]) ?? [];
  if (!marks) return;
  lines.shift();
  return make(`h${Math.min(marks.length + 2, 6)}`, {}, ...spans(text));
}

/** @type {Reader} */
function rule(lines) {
  if (!RULE.test(lines[0])) return;
  lines.shift();
  return make("hr", {});
}

/** @type {Reader} */
function quote(lines, depth) {
  const inside = takeWhile(lines, (line) => line.startsWith(">")).map((line) =>
    line.replace(/^> ?/, ""),
  );
  return inside.length ? make("blockquote", {}, ...blocks(inside, depth + 1)) : undefined;
}

/** @type {Reader} */
function list(lines, depth) {
  const [, indent, first] = ITEM.exec(lines[0]) ?? [];
  if (!first) return;
  const [items, isNumbered] = [/** @type {Element[]} */ ([]), first.length > 1];
  for (let item; (item = ITEM.exec(lines[0] ?? "")) && item[2].length > 1 === isNumbered;) {
    // Models indent an item's fences, but often not the code between them.
    let isFenced = false;
    const [head, ...rest] = takeWhile(lines, (line, at) => {
      const belongs = isFenced || !at || !line.trim() || indentOf(line) > indent.length;
      if (FENCE.test(line.replace(ITEM, ""))) isFenced = !isFenced;
      return belongs;
    });
    const inside = [head.slice(item[0].length), ...outdent(rest, item[0].length)];
    items.push(make("li", {}, ...blocks(inside, depth + 1)));
  }
  return isNumbered ? make("ol", { start: parseInt(first) }, ...items) : make("ul", {}, ...items);
}

/**
 * @param {string[]} lines
 * @param {number} at
 */
const startsGrid = (lines, at) =>
  lines[at].includes("|") && /^(?=.*\|)(?=.*-)[ |:-]+$/.test(lines[at + 1] ?? "");

/** @type {Reader} */
function grid(lines) {
  if (!startsGrid(lines, 0)) return;
  const [head, , ...body] = takeWhile(lines, (line) => line.includes("|"));
  /** @type {(tag: string, line: string) => Element} */
  const row = (tag, line) => {
    const cells = line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
    return make("tr", {}, ...cells.map((cell) => make(tag, {}, ...spans(cell.trim()))));
  };
  return make("table", {}, row("th", head), ...body.map((line) => row("td", line)));
}

/** @param {string[]} lines */
function paragraph(lines) {
  /** @type {(line: string, at: number) => boolean} */
  const endsIt = (line, at) =>
    [/^\s*$/, /^>/, FENCE, HEADING, ITEM, RULE].some((start) => start.test(line)) ||
    startsGrid(lines, at);
  return make(
    "p",
    {},
    ...spans(takeWhile(lines, (line, at) => !at || !endsIt(line, at)).join("\n")),
  );
}

/**
 * @param {string} text
 * @returns {(Element | string)[]}
 */
function spans(text) {
  const found = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    found.push(text.slice(end, match.index), span(match.groups ?? {}));
    end = match.index + match[0].length;
  }
  return [...found, text.slice(end)];
}

/** @param {Record<string, string>} groups */
function span({ escaped, code, strong, em, struck, link, address }) {
  if (code) return make("code", {}, code);
  if (strong) return make("strong", {}, ...spans(strong));
  if (em) return make("em", {}, ...spans(em));
  if (struck) return make("s", {}, struck);
  if (link)
    return make(
      "a",
      { href: address, title: address, target: "_blank", rel: "noreferrer" },
      ...spans(link),
    );
  return escaped;
}
