// The ranges of a draft: one row for each dynamic dimension of the inputs, and for each tensor that has or needs a range.

import { bound, code, h, soft, table } from "./dom.js";
import { shape } from "./words.js";

const BOUNDS = ["min", "opt", "max"];
const KINDS = ["dims", "shapes", "values"];
// Exporters' words for "any size". As on the server, such an axis is called `input[axis]`.
const UNNAMED = /^(\?|\*|-1|none|null|unknown)$/i;

const written = (size) => (Array.isArray(size) ? `[${size.map(written).join(", ")}]` : JSON.stringify(size));
const isFilled = (row) => BOUNDS.some((end) => row[end]);
const entriesOf = (options) => KINDS.flatMap((kind) => Object.entries(options?.[kind] ?? {}).map(([name, range]) => ({ kind, name, range })));

/** A job's `dims`, `shapes` and `values` as rows of text. */
export const typedRanges = (options) => entriesOf(options).filter(({ range }) => typeof range !== "string")
  .map(({ kind, name, range }) => ({ kind, name, ...Object.fromEntries(BOUNDS.map((end) => [end, written(range[end])])) }));

/** The reverse. */
export const rangesOf = (rows) => Object.fromEntries(KINDS.map((kind) =>
  [kind, Object.fromEntries(rows.filter((row) => row.kind === kind && isFilled(row)).map((row) => [row.name, rangeOf(row)]))]));

function rangeOf(row) {
  if (!row.min || !row.max) throw new Error(`Give "${row.name}" both a min and a max. To fix its size, give the same in both.`);
  const read = (text) => {
    const sizes = text.split(/[\s,x[\]]+/).filter(Boolean).map(Number);
    if (!sizes.every(Number.isInteger)) throw new Error(`"${text}", given for "${row.name}", is not whole numbers like [1, 3, 224].`);
    return row.kind === "dims" ? sizes[0] : sizes;
  };
  return Object.fromEntries(BOUNDS.filter((end) => row[end]).map((end) => [end, read(row[end])]));
}

export function shapesCard(model, draft) {
  const [inputs, following] = [model?.inputs ?? [], model?.dependent_dims ?? {}];
  const users = usersBySymbol(inputs);
  const wanted = [
    ...[...users.keys()].filter((name) => !Object.hasOwn(following, name)).map((name) => ({ kind: "dims", name })),
    ...inputs.filter((input) => !input.shape && isTensor(input)).map(({ name }) => ({ kind: "shapes", name })),
    ...entriesOf(draft.example),
  ];
  // A row that was filled in stays, whichever model is chosen.
  const rows = new Map([...wanted, ...draft.ranges.filter(isFilled)].map(({ range: _, ...row }) => [`${row.kind} ${row.name}`, row]));
  draft.ranges = [...rows.values()];

  const note = ({ kind, name }) => {
    if (kind !== "dims") return kind === "shapes" ? "its shape" : "its values";
    const names = [...(users.get(name) ?? [])];
    return names.length ? `in ${names.slice(0, 3).join(", ")}${names.length > 3 ? ", …" : ""}` : model && "in no input of this model";
  };
  const box = (row, end) => {
    const example = row.kind !== "dims" && draft.example?.[row.kind]?.[row.name];
    const kind = row.kind === "dims" ? { type: "number", min: 0, step: 1 } : {};
    return bound(row, end, h("input", { ...kind, placeholder: example ? written(example[end] ?? example.max ?? example) : end, "aria-label": `${row.name} ${end}` }));
  };
  const ranges = h("div", { class: "pad ranges" },
    ["Range of", ...BOUNDS].map((title) => h("b", { class: "soft small" }, title)),
    draft.ranges.map((row) => [h("span", {}, code(row.name), " ", soft(h("small", {}, note(row)))), BOUNDS.map((end) => box(row, end))]));
  const described = inputs.map((input) => [code(input.name), input.dtype, code(shape(input.shape))]);
  const hint = rows.size
    ? "Give each a min and a max, or the same in both to fix it. What you leave empty is taken from your samples."
    : model && "No input has a dynamic dimension, so there is nothing to fill in.";
  return [
    h("p", { class: "soft" }, hint),
    h("div", { class: "card" }, model && table(["Input", "Type", "Shape"], described), rows.size > 0 && ranges),
    Object.entries(following).slice(0, 3).map(([symbol, formula]) => h("p", { class: "soft" }, code(symbol), " follows as ", code(formula), ".")),
  ];
}

const isTensor = ({ dtype }) => !dtype.includes("<");

function usersBySymbol(inputs) {
  const users = new Map();
  for (const input of inputs.filter(isTensor)) {
    for (const [axis, dim] of (input.shape ?? []).entries()) {
      if (typeof dim === "number") continue;
      const symbol = dim === null || UNNAMED.test(dim) ? `${input.name}[${axis}]` : dim;
      users.set(symbol, (users.get(symbol) ?? new Set()).add(input.name));
    }
  }
  return users;
}
