// A job's candidates: a plot of error against latency or size, and a table. The report shows the same.

import { badge, h, svg, table } from "./dom.js";
import { milliseconds, percent, size } from "./words.js";

const [LEFT, RIGHT, TOP, BOTTOM, LEAST_EXPONENT] = [64, 520, 16, 236, -6];
const TONES = { chosen: "good", failed: "bad", "gate failed": "bad", inconclusive: "warn" };

export function candidatesCard({ candidates, choice }) {
  const all = candidates.map((each, number) => {
    const failed = each.failure && (each.failure.code === "gate_failed" ? "gate failed" : "failed");
    return { ...each, outcome: failed ?? (number === choice.candidate ? "chosen" : each.verification) };
  });
  const rows = all.map((each) => [
    [each.name, each.failure && h("div", { class: "soft small" }, each.failure.detail.slice(0, 400))],
    badge(each.outcome, TONES[each.outcome]),
    Object.entries(each.flop_shares).filter(([, share]) => share >= 0.005)
      .map(([name, share]) => `${percent(Number(share.toFixed(3)))} ${name.replace("_", " ")}`).join(", ") || "-",
    each.engine_bytes ? `${each.engines}, ${size(each.engine_bytes)}` : "-",
    each.error === null ? "-" : each.error > 1e-10 ? each.error.toPrecision(2) : "0",
    each.cosine?.toFixed(4) ?? "-",
    each.latency_ms === null ? "not measured" : milliseconds(each.latency_ms),
  ]);
  const headers = ["Candidate", "Outcome", "Work by format", "Engines", "Error", "Cosine", "Latency"];
  return [h("h2", {}, "Candidates"), h("p", { class: "soft" }, choice.detail), h("div", { class: "card" }, plot(all), table(headers, rows))];
}

function plot(all) {
  const isTimed = all.some((each) => each.latency_ms);
  const found = all
    .map((each) => ({ ...each, across: isTimed ? each.latency_ms : each.engine_bytes / 2 ** 20 }))
    .filter((each) => each.across && each.error !== null)
    .map((each) => ({ ...each, exponent: Math.max(Math.log10(each.error), LEAST_EXPONENT) }))
    .sort((a, b) => b.exponent - a.exponent);
  if (found.length < 2) return null;
  const widest = Math.max(...found.map((each) => each.across));
  const unit = 10 ** Math.floor(Math.log10(widest / 5));
  const step = unit * [1, 2, 5, 10].find((factor) => 5 * unit * factor >= widest);
  const [steps, low, high] = [Math.ceil(widest / step), Math.floor(found.at(-1).exponent), Math.floor(found[0].exponent) + 1];
  const xOf = (across) => LEFT + ((RIGHT - LEFT) * across) / (steps * step);
  const yOf = (exponent) => BOTTOM - ((BOTTOM - TOP) * (exponent - low)) / (high - low);
  const through = (first, last) => Array.from({ length: last - first + 1 }, (_, n) => first + n);

  const gap = Math.min(15, (BOTTOM - TOP) / (found.length - 1));
  let level = TOP - gap;
  const points = found.map((each, n) => {
    const [x, y, label] = [xOf(each.across), yOf(each.exponent), each.name.length > 22 ? `${each.name.slice(0, 21)}…` : each.name];
    level = Math.min(Math.max(y, level + gap), BOTTOM - (found.length - 1 - n) * gap);
    return svg("g", { class: TONES[each.outcome] ?? "" },
      svg("line", { x1: x, y1: y, x2: 536, y2: level }), svg("circle", { cx: x, cy: y, r: 5 }), svg("text", { x: 540, y: level }, label));
  });
  const title = isTimed ? "Latency in ms" : "Engines in MiB (latency was not measured)";
  return svg("svg", { class: "plot", viewBox: "0 0 700 280", role: "img", "aria-label": `Each candidate's error against: ${title}` },
    through(low, high).map((n) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: yOf(n), y2: yOf(n) }),
      svg("text", { class: "end", x: 56, y: yOf(n) }, n ? `${n === LEAST_EXPONENT ? "≤" : ""}1e${n}` : "1"),
    ]),
    through(0, steps).map((n) => svg("text", { class: "middle", x: xOf(n * step), y: 252 }, `${Number((n * step).toPrecision(6))}`)),
    svg("text", { class: "middle", x: 292, y: 270 }, title),
    svg("text", { class: "middle", transform: "translate(10 126) rotate(-90)" }, "Relative error"),
    points);
}
