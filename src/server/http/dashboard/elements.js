// Building and updating elements. Strings become text nodes, so nobody's text is ever markup.

/** @typedef {Node | string} Child */

/** @param {string} id */
export const find = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {string} namespace */
function maker(namespace) {
  /**
   * @param {string} tag
   * @param {Record<string, string | number>} attributes
   * @param {Child[]} children
   */
  return (tag, attributes, ...children) => {
    const element = document.createElementNS(namespace, tag);
    Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, `${value}`));
    element.append(...children);
    return element;
  };
}

export const make = maker("http://www.w3.org/1999/xhtml");
export const draw = maker("http://www.w3.org/2000/svg");

/**
 * Changes only what differs, so that the reader keeps focus, selection and what they unfolded.
 * @param {Node} parent
 * @param {Child[]} children
 */
export function show(parent, ...children) {
  children.forEach((child, at) => {
    const [shown, wanted] = [
      parent.childNodes[at],
      typeof child === "string" ? new Text(child) : child,
    ];
    if (!shown) parent.appendChild(wanted);
    else if (shown.nodeName !== wanted.nodeName) shown.replaceWith(wanted);
    else if (!shown.isEqualNode(wanted)) update(shown, wanted);
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/**
 * @param {Node} shown
 * @param {Node} wanted
 */
function update(shown, wanted) {
  if (!(shown instanceof Element && wanted instanceof Element)) {
    shown.nodeValue = wanted.nodeValue;
    return;
  }
  const stale = shown
    .getAttributeNames()
    .filter((name) => name !== "open" && !wanted.hasAttribute(name));
  stale.forEach((name) => shown.removeAttribute(name));
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  show(shown, ...wanted.childNodes);
}

/**
 * Handles the clicks of `parent` or of the buttons in it, since `show` keeps no listeners.
 * @param {HTMLElement} parent
 * @param {(button: HTMLButtonElement) => void} handle
 */
export function onButtons(parent, handle) {
  parent.addEventListener("click", ({ target, detail }) => {
    // The second click of a double one would land on the button's opposite.
    if (target instanceof HTMLButtonElement && detail < 2) handle(target);
  });
}

/**
 * The choice stays for as long as it is among them.
 * @param {HTMLInputElement} select
 * @param {string[]} names
 * @param {string | undefined} preferred
 */
export function offer(select, names, preferred) {
  const chosen = [select.value, preferred, names[0]].find((name) => names.includes(name ?? ""));
  show(select, ...names.map((name) => make("option", { value: name }, name)));
  if (chosen && select.value !== chosen) select.value = chosen;
}

/**
 * Each cell carries its column's name, for a screen that is too narrow for a heading.
 * @param {string[]} columns
 * @param {Child[][]} rows
 */
export function table(columns, rows) {
  if (!rows.length) return make("p", { class: "quiet" }, "Nothing yet.");
  const head = make("tr", {}, ...columns.map((name) => make("th", { scope: "col" }, name)));
  const body = rows.map((cells) =>
    make(
      "tr",
      {},
      ...cells.map((cell, at) =>
        make("td", { "data-column": columns[at] }, ...(cell ? [cell] : [])),
      ),
    ),
  );
  return make("table", {}, make("thead", {}, head), make("tbody", {}, ...body));
}

/** @param {[ink: string, label: string][]} entries */
export const legend = (entries) =>
  make(
    "p",
    { class: "legend" },
    ...entries.map(([ink, label]) => make("span", { class: ink }, label)),
  );

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} value */
export const count = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${Math.round(ms)} ms`;
  if (ms >= 172_800_000) return `${count(ms / 86_400_000)} days`;
  if (ms >= 7_200_000) return `${count(ms / 3_600_000)} h`;
  return ms < 120_000 ? `${count(ms / 1000)} s` : `${count(ms / 60_000)} min`;
}

/**
 * By most of its words. A browser goes by the first, which in a technical text is often a Latin one.
 * @param {string} text
 */
export function direction(text) {
  const words = text.slice(0, 2000).match(/\p{L}[\p{L}\p{M}]*/gu) ?? [];
  const leftward = words.filter((word) => /[\p{sc=Arab}\p{sc=Hebr}\p{sc=Syrc}\p{sc=Thaa}]/u.test(word));
  return 2 * leftward.length >= Math.max(words.length, 1) ? "rtl" : "ltr";
}
