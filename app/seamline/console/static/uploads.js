// The fields for a model and for samples. A file is uploaded as it is chosen, so a draft holds only its id.

import { get, upload } from "./api.js";
import { bar, fill, guarded, h, soft, warning } from "./dom.js";
import { count, size } from "./words.js";

const nameOf = (source) => source.name || source.id.slice(0, 12);

export function modelField(id, signal, onChange) {
  const words = h("span");
  const say = (title, detail, ...more) => fill(words, h("b", {}, title), soft(detail), more);
  const show = (model) => {
    zone.classList.toggle("done", Boolean(model));
    if (!model) return say("Drop an ONNX model here, or choose one", "With external data, send a zip or tar of both.");
    const opsets = Object.entries(model.opsets).map((pair) => pair.join(" ")).join(", ");
    say(nameOf(model), `${count(model.nodes, "node")} · ${size(model.size)} · ${opsets}`, h("div", { class: "soft small" }, "Drop or choose another file to replace it."));
  };
  const { input, problem, ready } = picker("models", "Model file", id, signal, { say, show, onChange });
  const zone = h("label", { class: "drop" }, input, words);
  input.ondragenter = () => zone.classList.add("over");
  input.ondragleave = input.ondrop = () => zone.classList.remove("over");
  return { element: [zone, problem], input, ready };
}

export function datasetField(label, hint, id, signal, onChange) {
  const words = h("span");
  const say = (title, detail, ...more) => fill(words, title, " ", soft(detail), more);
  const show = (dataset) => {
    remove.hidden = !dataset;
    if (dataset) say(nameOf(dataset), count(dataset.samples.length, "sample"));
    else say("Choose a file:", hint);
  };
  const { input, problem, ready, choose } = picker("datasets", label, id, signal, { say, show, onChange });
  const remove = h("button", { type: "button", class: "link", "aria-label": `Remove ${label.toLowerCase()}`, onclick: () => choose(null) }, "Remove");
  const row = h("div", { class: "row" }, h("label", { class: "drop slim" }, input, words), remove);
  return { element: h("div", { class: "field" }, h("span", {}, label), h("div", {}, row, problem)), input, ready };
}

/** A file that is refused changes nothing: the earlier one stays chosen. The input is disabled while it uploads. */
function picker(kind, label, id, signal, { say, show, onChange }) {
  const [input, problem] = [h("input", { type: "file", "aria-label": label }), h("div")];
  let chosen = null;
  const choose = (source) => {
    show((chosen = source));
    onChange(source);
  };
  input.onchange = guarded(problem, async () => {
    const [file] = input.files;
    if (!file) return;
    const progress = bar("Upload");
    say(file.name, `Uploading ${size(file.size)}`, progress);
    input.disabled = true;
    try {
      if (!file.size) throw new Error(`${file.name} is empty. Check that its download or export finished.`);
      choose(await upload(kind, file, signal, (done) => (done < 1 ? progress.show(done) : say(file.name, "Reading it…"))));
    } finally {
      show(chosen);
      Object.assign(input, { disabled: false, value: "" });
    }
  });
  const stored = id ? get(`v1/${kind}/${id}`, signal) : Promise.resolve(null);
  const ready = stored.then(choose, (error) => {
    if (error.status !== 404) throw error;
    fill(problem, warning("The earlier file is no longer on the server. Choose it again."));
    choose(null);
  });
  return { input, problem, ready, choose };
}
