// The form's fields for the gate `no_regression_against` and its thresholds.

import { bound, field, h, suggesting } from "./dom.js";

// By their place in `gates.regression`.
const THRESHOLDS = [
  { path: ["accuracy", "min_cosine"], label: "Min cosine to its outputs", min: -1, max: 1, placeholder: "They must be related" },
  { path: ["accuracy", "min_snr_db"], label: "Min SNR to its outputs, in dB", min: -200, max: 200 },
  { path: ["accuracy", "min_top1_agreement"], label: "Min top-1 agreement, from 0 to 1", min: 0, max: 1 },
  { path: ["max_flop_share_loss"], label: "Max loss of accelerated work, from 0 to 1", min: 0, max: 1 },
  { path: ["max_extra_engines"], label: "Max extra engines", min: 0, step: 1 },
  { path: ["max_error_factor"], label: "Max error, times the baseline's", min: 0 },
  { path: ["max_size_factor"], label: "Max bundle size, times the baseline's", min: 0 },
  { path: ["max_latency_factor"], label: "Max latency, times the baseline's", min: 0 },
];

/** Removes the value at `path` and returns it. Each map that this leaves empty goes too. */
function take(map, [key, ...rest]) {
  const value = rest.length ? map[key] && take(map[key], rest) : map[key];
  if (!rest.length || !Object.keys(map[key] ?? {}).length) delete map[key];
  return value;
}

/** Takes what has a field here out of a job's options. */
export function takeBaseline(options) {
  const thresholds = THRESHOLDS.map(({ path }) => [path.at(-1), take(options, ["gates", "regression", ...path]) ?? ""]);
  const compare = take(options, ["gates", "regression", "compare_outputs"]);
  return {
    against: take(options, ["gates", "no_regression_against"]) ?? "",
    compare_outputs: compare ?? true,
    // Asked for outright, it fails where the outputs cannot be compared.
    must_compare: compare === true,
    ...Object.fromEntries(thresholds),
  };
}

/** The reverse: a job's `gates`. */
export function gatesOf(baseline) {
  if (!baseline.against.trim()) return {};
  const regression = baseline.compare_outputs && !baseline.must_compare ? {} : { compare_outputs: baseline.compare_outputs };
  for (const { path } of THRESHOLDS.filter(({ path }) => baseline[path.at(-1)] !== "")) {
    const map = path.length > 1 ? (regression[path[0]] ??= {}) : regression;
    map[path.at(-1)] = Number(baseline[path.at(-1)]);
  }
  return { no_regression_against: baseline.against.trim(), regression };
}

export function baselineCard(baseline, names) {
  const against = bound(baseline, "against", h("input", { placeholder: "NAME@ALIAS, NAME@VERSION or a job's id", autocomplete: "off" }));
  const aliases = names.flatMap(({ name, aliases }) => Object.keys(aliases).map((alias) => `${name}@${alias}`));
  const boxes = THRESHOLDS.map(({ path, label, ...limits }) =>
    field(label, bound(baseline, path.at(-1), h("input", { type: "number", step: "any", placeholder: "The default", ...limits }))));
  const compares = h("input", { type: "checkbox", checked: baseline.compare_outputs, oninput: () => (baseline.compare_outputs = compares.checked) });
  const isSet = !baseline.compare_outputs || THRESHOLDS.some(({ path }) => baseline[path.at(-1)] !== "");
  const thresholds = h("details", { class: "thresholds", open: isSet },
    h("summary", {}, "Thresholds"), h("div", { class: "fields" }, boxes, h("label", {}, compares, " Compare the outputs")));
  const show = () => (thresholds.hidden = !against.value.trim());
  against.addEventListener("input", show);
  show();
  return [
    h("p", { class: "soft" }, "The job fails if it is worse than the baseline or breaks its callers. With samples, their outputs are compared too."),
    h("div", { class: "card pad" }, field("Baseline", against), suggesting(against, aliases), thresholds),
  ];
}
