// The first page: drop a model, fill in its shapes, submit. Its draft is kept in the tab until the job exists.

import { create, get, jobPath, list, parseJson, releaseNames } from "./api.js";
import { baselineCard } from "./baseline.js";
import { bound, empty, field, fill, guarded, h } from "./dom.js";
import { draftOf, requestOf } from "./draft.js";
import { jobsTable } from "./jobs.js";
import { watch } from "./live.js";
import { forbidden } from "./messages.js";
import { forget, keep, recall } from "./session.js";
import { shapesCard } from "./shapes.js";
import { datasetField, modelField } from "./uploads.js";

const PRECISIONS = ["fp32", "fp16", "bf16", "int8", "fp8", "int4", "auto"];
const EXPORTS = ["lean", "epcontext", "triton"];

/** With `earlierId`, the form starts from that job's model and options. The query may name a baseline. */
export async function newJobPage(page, earlierId) {
  const [place, recent] = [h("div"), h("div", { class: "recent" })];
  fill(page.view,
    h("h1", {}, "Compile a model"),
    h("p", { class: "soft" }, "TensorRT takes what it can. ONNX Runtime runs the rest, and the report says why."),
    place, recent);
  const refusal = forbidden(page.caller, "submit", "submit jobs");
  const begin = async () => fill(place, refusal ? empty(refusal) : await jobForm(page, earlierId, () => begin().catch(page.fail)));
  await begin();
  watch(page, recent, () => list("v1/jobs", 5, page.signal), ({ items }) => items.length > 0 && [h("h2", {}, "Recent jobs"), jobsTable(items)]);
}

async function firstDraft({ signal, query }, earlierId) {
  const draft = draftOf(earlierId ? await get(jobPath(earlierId), signal, parseJson) : {});
  // A release's labels, such as its commit, would not be true of the model that is to replace it.
  if (query.has("against")) [draft.baseline.against, draft.labels] = [query.get("against"), []];
  return draft;
}

async function jobForm(page, earlierId, beginAgain) {
  const { signal, caller, query } = page;
  const name = `draft ${caller.project} ${earlierId ?? ""} ${query}`;
  const [draft, backends, names] = await Promise.all([
    recall(name) ?? firstDraft(page, earlierId), get("v1/backends", signal), releaseNames(signal),
  ]);
  const save = () => keep(name, draft);
  const [shapes, problem, details] = [h("div"), h("div"), h("div", { class: "details", hidden: !draft.model_id })];

  let model;
  const drawShapes = () => fill(shapes, shapesCard(model, draft));
  const modelFile = modelField(draft.model_id, signal, (chosen) => {
    model = chosen;
    drawShapes();
    if (!model) return;
    [draft.model_id, details.hidden] = [model.id, false];
    save();
  });
  const dataset = (key, label, hint) => datasetField(label, hint, draft[key], signal, (chosen) => {
    draft[key] = chosen?.id;
    if (draft.model_id) save();
  });
  const samples = dataset("dataset_id", "Samples", ".npz, Polygraphy's JSON or an archive");
  const calibration = dataset("calibration_dataset_id", "Calibration set", "for int8 and fp8, if not the samples");
  const files = [modelFile, samples, calibration];
  await Promise.all(files.map((file) => file.ready));

  const submit = guarded(problem, async (kind) => {
    if (files.some((file) => file.input.disabled)) throw new Error("A file is still being uploaded. Submit when it is done.");
    if (!model) throw new Error("Choose a model first.");
    const job = await create("v1/jobs", requestOf(draft, kind)).catch((error) => {
      draft.example = error.example ?? draft.example;
      if (error.example) drawShapes();
      throw error;
    });
    forget(name);
    page.go(`#/jobs/${job.id}`);
  });
  const buttons = [h("button", { class: "primary", value: "compile" }, "Compile"), h("button", { value: "plan" }, "Plan only")];
  const onsubmit = async (event) => {
    event.preventDefault();
    for (const button of buttons) button.disabled = true;
    await submit(event.submitter.value);
    for (const button of buttons) button.disabled = false;
  };
  const startOver = () => {
    forget(name);
    beginAgain();
  };

  fill(details,
    h("h2", {}, "Shapes"),
    shapes,
    h("h2", {}, "Options"),
    h("div", { class: "card pad fields" },
      optionFields(draft, backends),
      h("div", { class: "whole fields two" }, samples.element, calibration.element),
      labelsField(draft.labels, save),
      field("More options, as JSON", bound(draft, "more", h("textarea", {
        rows: 2, spellcheck: false, placeholder: '{"gates": {"min_flop_share": 0.95}, "exclude_ops": ["Sin"]}',
      })), "whole")),
    h("h2", {}, "No regression"),
    baselineCard(draft.baseline, names),
    problem,
    h("div", { class: "actions" }, buttons, h("button", { type: "button", class: "link", onclick: startOver }, "Start over")));
  return h("form", { onsubmit, oninput: () => draft.model_id && save() }, modelFile.element, details);
}

function optionFields(draft, backends) {
  draft.backend ||= backends.find((each) => each.default)?.name;
  const served = new Set(backends.filter(({ workers }) => workers.length).map(({ name }) => name));
  const names = new Set([...backends.map(({ name }) => name), draft.backend]);
  const backend = h("select", {}, [...names].map((name) => new Option(served.has(name) ? name : `${name} (no live worker)`, name)));
  const exports = EXPORTS.map((name) => h("label", {},
    h("input", {
      type: "checkbox",
      checked: draft.exports.includes(name),
      oninput: (event) => (draft.exports = event.target.checked ? [...draft.exports, name] : draft.exports.filter((other) => other !== name)),
    }), ` ${name}`));
  return [
    field("Backend", bound(draft, "backend", backend)),
    field("Precision", bound(draft, "precision", h("select", {}, PRECISIONS.map((name) => new Option(name))))),
    field("Targets, like sm89", bound(draft, "targets", h("input", { placeholder: "The backend's default" }))),
    field("Priority, from -100 to 100", bound(draft, "priority", h("input", { type: "number", min: -100, max: 100, step: 1 }))),
    h("div", { class: "field" }, h("span", {}, "Exports, beside the bundle"), h("div", { class: "row" }, exports)),
  ];
}

/** A name and a value are two boxes, so no character in either has a meaning. */
function labelsField(labels, save) {
  const rows = h("div");
  const add = (label) => {
    const remove = () => {
      labels.splice(labels.indexOf(label), 1);
      row.remove();
      save();
    };
    const row = h("div", { class: "row" },
      ["name", "value"].map((part) => bound(label, part, h("input", { placeholder: part, "aria-label": `Label ${part}` }))),
      h("button", { type: "button", class: "link", "aria-label": "Remove label", onclick: remove }, "Remove"));
    rows.append(row);
    return row;
  };
  const addEmpty = () => {
    labels.push({ name: "", value: "" });
    add(labels.at(-1)).firstChild.focus();
  };
  labels.forEach(add);
  return h("div", { class: "field whole labels" },
    h("span", {}, "Labels"), rows, h("div", {}, h("button", { type: "button", class: "link", onclick: addEmpty }, "Add a label")));
}
