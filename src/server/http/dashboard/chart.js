// Line charts, drawn at their size on the screen so that their labels keep theirs.

import { count, draw, legend, make, show, size } from "./elements.js";

/**
 * @typedef {[x: number, y: number]} Point
 * @typedef {{name: string, points: Point[]}} Line
 * @typedef {object} Axis
 * @property {number} from
 * @property {number} to
 * @property {number[]} ticks
 * @property {(x: number) => string} label
 * @property {number} longestStep Points further apart are not joined: nothing is known between them.
 * @typedef {{ceiling: (value: number) => number, label: (value: number) => string}} Scale
 */

const HEIGHT = 130;
const MARGIN = { left: 58, right: 20, top: 8, bottom: 20 };

/** @type {Scale} */
export const COUNTS = {
  label: count,
  ceiling(value) {
    const unit = 10 ** Math.floor(Math.log10(value));
    return unit * ([1, 2, 4, 6, 8].find((step) => step * unit >= value) ?? 10);
  },
};

/** @type {Scale} */
export const BYTES = { label: size, ceiling: (value) => 2 ** Math.ceil(Math.log2(value)) };

/**
 * @param {Element} figure
 * @param {string} title
 * @param {Axis} axis
 * @param {Scale} scale
 * @param {Line[]} lines
 */
export function drawChart(figure, title, axis, scale, lines) {
  const width = Math.max(figure.clientWidth, 160);
  const top = scale.ceiling(
    Math.max(2, ...lines.flatMap(({ points }) => points.map(([, y]) => y))),
  );
  const [left, right, floor] = [MARGIN.left, width - MARGIN.right, HEIGHT - MARGIN.bottom];
  /** @param {number} x */
  const across = (x) => left + ((x - axis.from) / (axis.to - axis.from)) * (right - left);
  /** @param {number} y */
  const down = (y) => floor - (y / top) * (floor - MARGIN.top);

  const levels = [0, top / 2, top].flatMap((y) => [
    draw("line", { x1: left, x2: right, y1: down(y), y2: down(y) }),
    draw("text", { class: "level", x: left - 5, y: down(y) + 4 }, scale.label(y)),
  ]);
  const ticks = axis.ticks.flatMap((x) => [
    draw("line", { x1: across(x), x2: across(x), y1: floor, y2: floor + 4 }),
    draw("text", { class: "tick", x: across(x), y: HEIGHT - 4 }, axis.label(x)),
  ]);
  const paths = lines.map(({ points }, ink) => {
    const steps = points.map(([x, y], at) => {
      const place = `${across(x).toFixed(1)},${down(y).toFixed(1)}`;
      return at && x - points[at - 1][0] <= axis.longestStep ? `L${place}` : `M${place}h0`;
    });
    return draw("path", { class: `ink-${ink}`, d: steps.join("") });
  });
  show(
    figure,
    make("figcaption", {}, title),
    draw(
      "svg",
      { height: HEIGHT, role: "img", "aria-label": title },
      ...levels,
      ...ticks,
      ...paths,
    ),
    legend(
      lines.map(({ name, points }, ink) => [
        `ink-${ink}`,
        `${name} ${scale.label(points.at(-1)?.[1] ?? 0)}`,
      ]),
    ),
  );
}
