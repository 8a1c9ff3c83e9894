// A draft is all that the form of a job holds, as it was typed. The fields write to it, and only it is read.

import { parseJson } from "./api.js";
import { gatesOf, takeBaseline } from "./baseline.js";
import { rangesOf, typedRanges } from "./shapes.js";

/** From an earlier job or, without one, empty. What has no field of its own goes into `more`. */
export function draftOf(job = {}) {
  const { kind: _, precision = "fp32", targets = [], exports = [], dims = {}, shapes = {}, values = {}, ...more } = job.options ?? {};
  const backend = typeof more.backend === "string" ? more.backend : "";
  if (backend) delete more.backend;
  const formulas = Object.entries(dims).filter(([, range]) => typeof range === "string");
  if (formulas.length) more.dims = Object.fromEntries(formulas);
  const baseline = takeBaseline(more);
  return {
    model_id: job.model_id,
    dataset_id: job.dataset_id,
    calibration_dataset_id: job.calibration_dataset_id,
    ranges: typedRanges({ dims, shapes, values }),
    example: job.error?.example,
    backend,
    precision,
    targets: targets.join(", "),
    exports,
    priority: job.priority ?? 0,
    baseline,
    labels: Object.entries(job.labels ?? {}).map(([name, value]) => ({ name, value })),
    more: Object.keys(more).length ? JSON.stringify(more) : "",
  };
}

/** The body of POST /v1/jobs. Throws what the user must mend first. */
export function requestOf(draft, kind) {
  const fields = {
    dataset_id: draft.dataset_id,
    calibration_dataset_id: draft.calibration_dataset_id,
    ...rangesOf(draft.ranges),
    backend: draft.backend || undefined,
    precision: draft.precision,
    targets: draft.targets.split(/[\s,]+/).filter(Boolean),
    exports: draft.exports,
    priority: Number(draft.priority),
    gates: gatesOf(draft.baseline),
    labels: labelsOf(draft.labels),
  };
  return { ...merged(fields, optionsOf(draft.more)), kind, model_id: draft.model_id };
}

const isMap = (value) => value?.constructor === Object;

/** Maps are merged key by key, and all else is replaced. So is a range, whose bounds belong together. */
function merged(under, over) {
  const isMerged = (name) => isMap(over[name]) && isMap(under[name]) && !("max" in under[name] && "min" in under[name]);
  const laid = Object.keys(over).map((name) => [name, isMerged(name) ? merged(under[name], over[name]) : over[name]]);
  return { ...under, ...Object.fromEntries(laid) };
}

function optionsOf(text) {
  let options;
  try {
    options = parseJson(text.trim() || "{}");
  } catch (error) {
    throw new Error(`"More options" is not JSON: ${error.message}`);
  }
  if (!isMap(options)) throw new Error('"More options" must be an object, like {"tf32": true}.');
  return options;
}

function labelsOf(rows) {
  const labels = new Map();
  for (const row of rows.filter(({ name, value }) => name.trim() || value)) {
    const name = row.name.trim();
    if (!name) throw new Error(`The label with the value "${row.value}" has no name.`);
    if (labels.has(name)) throw new Error(`Two labels are called "${name}".`);
    labels.set(name, row.value);
  }
  return Object.fromEntries(labels);
}
