// A small chart for each figure of a name's versions.

import { h, svg } from "./dom.js";
import { cosine, milliseconds, percent, size } from "./words.js";

const [LEFT, RIGHT, TOP, BOTTOM] = [60, 164, 8, 68];
const fromZero = (values) => [0, Math.max(...values)];
const toOne = (values) => [Math.min(...values, 0.999), 1];
const FIGURES = [
  { title: "Bundle size", of: (release) => release.figures.bundle_bytes, write: size, span: fromZero },
  { title: "Work accelerated", of: (release) => release.figures.flop_share, write: percent, span: () => [0, 1] },
  { title: "Cosine to the uploaded model", of: (release) => release.accuracy.cosine, write: cosine, span: toOne },
  { title: "Top-1 agreement", of: ({ accuracy }) => (accuracy.cosine === null ? accuracy.top1_agreement : null), write: percent, span: toOne },
  { title: "Cosine to its baseline", of: (release) => release.baseline_accuracy?.cosine, write: cosine, span: toOne },
  { title: "Latency, p50", of: (release) => release.figures.latency_ms, write: milliseconds, span: fromZero },
];

/** `releases` begins with the oldest. */
export const trends = (releases) => releases.length > 1 && h("div", { class: "trends" }, FIGURES.map((figure) => chart(figure, releases)));

function chart({ title, of, write, span }, releases) {
  const known = releases.map((release, index) => ({ release, index, value: of(release) })).filter(({ value }) => typeof value === "number");
  if (!known.length) return null;
  const [low, high] = span(known.map(({ value }) => value));
  const x = (index) => LEFT + ((RIGHT - LEFT) * index) / (releases.length - 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low || 1);
  const words = ({ release, value }) => `version ${release.version}: ${write(value)}`;
  return h("figure", { class: "card pad" },
    h("figcaption", { class: "soft small" }, title),
    svg("svg", { class: "plot", viewBox: "0 0 176 92", role: "img", "aria-label": `${title}, ${known.map(words).join(", ")}` },
      [low, high].map((value) => [
        svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value) }),
        svg("text", { class: "end", x: LEFT - 8, y: y(value) }, write(value)),
      ]),
      [0, releases.length - 1].map((index) => svg("text", { class: "middle", x: x(index), y: 84 }, `@${releases[index].version}`)),
      svg("polyline", { points: known.map(({ index, value }) => `${x(index)},${y(value)}`).join(" ") }),
      known.map((point) => svg("circle", { class: point.release.aliases.length ? "aliased" : "", cx: x(point.index), cy: y(point.value), r: 3 },
        svg("title", {}, [words(point), ...point.release.aliases].join(", "))))));
}
