// Two jobs side by side.

import { get, jobPath } from "./api.js";
import { badge, code, fill, h, table } from "./dom.js";
import { count, milliseconds, number, percent, size } from "./words.js";

const MOVES_SHOWN = 200;
const FIGURES = [
  ["kind", "Kind", String],
  ["flop_share", "Work accelerated", percent],
  ["engines", "Engines", number],
  ["fallback_nodes", "Fallbacks", number],
  ["precision", "Precision", String],
  ["verification", "Verification", String],
  ["max_abs_error", "Largest error", (error) => (error ? error.toExponential(2) : "0")],
  ["bundle_bytes", "Bundle", size],
  ["latency_ms", "Latency, p50", milliseconds],
  ["device", "Measured on", String],
];

export async function comparePage({ view, signal }, beforeId, afterId) {
  const diff = await get(`${jobPath(afterId)}/diff?against=${encodeURIComponent(beforeId)}`, signal);
  const { before, after, moved } = diff;
  const link = (id) => h("a", { href: `#/jobs/${id}`, title: id }, code(`…${id.slice(-8)}`));
  const [first, second] = [before, after].map((side) => side.model_name || side.source_sha256.slice(0, 12));
  const figures = FIGURES.filter(([key]) => before[key] !== null || after[key] !== null).map(([key, label, write]) => {
    const [old, now] = [before, after].map((side) => (side[key] === null ? "none" : write(side[key])));
    return [label, old, h("span", { class: old === now ? "soft" : "changed" }, now)];
  });
  const changes = [...diff.options, ...diff.versions].map((change) =>
    [change.name, JSON.stringify(change.before), JSON.stringify(change.after)].map(code));
  const moves = moved.slice(0, MOVES_SHOWN).map((move) => [code(move.node), move.op_type, move.before, move.after, move.reason]);
  const contract = diff.interface.map((change) => [
    change.kind, code(change.name), change.before ?? "none", change.after ?? "none",
    change.breaks ? badge("breaks callers", "bad") : badge("compatible"),
  ]);
  const card = (...content) => h("div", { class: "card" }, table(...content));

  fill(view,
    h("h1", {}, "Comparison"),
    h("p", { class: "soft" },
      before.source_sha256 === after.source_sha256 ? `Both jobs had ${first}.` : `The models differ: ${first}, then ${second}.`),
    card(["", "Before", "After"], [["Job", link(beforeId), link(afterId)], ...figures], false),
    h("h2", {}, "Inputs, outputs, ranges and targets"),
    contract.length > 0 ? card(["Change", "Of", "Before", "After", "Effect"], contract) : h("p", { class: "soft" }, "They are the same."),
    changes.length > 0 && [h("h2", {}, "Options and versions"), card(["Name", "Before", "After"], changes)],
    h("h2", {}, "Nodes"),
    h("p", { class: "soft" },
      `${count(moved.length, "node")} moved, ${number(diff.added_nodes.length)} added, ${number(diff.removed_nodes.length)} removed.`,
      moved.length > MOVES_SHOWN && ` These are the first ${MOVES_SHOWN} moves.`),
    moves.length > 0 && card(["Node", "Operator", "From", "To", "Reason"], moves));
}
