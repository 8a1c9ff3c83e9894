// Builds elements. A string child always becomes a text node.

export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name === "class" || name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  return fill(element, ...children);
}

export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return fill(element, ...children);
}

/** Replaces the children. Arrays are flattened; null, false and "" are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const code = (text) => h("code", {}, text);
export const soft = (...children) => h("span", { class: "soft" }, ...children);
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);
export const warning = (text) => h("p", { class: "alert", role: "alert" }, text);
export const empty = (...children) => h("div", { class: "card empty" }, ...children);
export const fact = (label, value, note) => h("div", {}, h("dt", {}, label), h("dd", {}, value, h("small", {}, note)));
export const field = (label, control, style = "") =>
  h("label", { class: `field ${style}` }, h("span", {}, label), control);

/** Shows `object[key]` in the control, and writes there what is typed. */
export function bound(object, key, control) {
  control.value = object[key] ?? "";
  control.oninput = () => (object[key] = control.value);
  return control;
}

/** Values to offer in the input. Put it beside that. */
export function suggesting(input, values) {
  const id = `suggestions-${Math.random()}`;
  input.setAttribute("list", id);
  return h("datalist", { id }, values.map((value) => new Option(value)));
}

/** On a phone each row becomes a block of labelled lines, unless `stack` is false. */
export function table(headers, rows, stack = true) {
  const cells = (row) => row.map((cell, index) => h("td", { "data-label": headers[index] }, cell));
  return h("table", { class: stack ? "stack" : "" },
    h("thead", {}, h("tr", {}, headers.map((header) => h("th", {}, header)))),
    h("tbody", {}, rows.map((row) => h("tr", {}, cells(row)))));
}

export function bar(label) {
  const done = h("i");
  const element = h("span", { class: "bar", role: "progressbar", "aria-label": label }, done);
  element.show = (fraction) => {
    done.style.width = `${fraction * 100}%`;
    element.setAttribute("aria-valuenow", Math.round(fraction * 100));
  };
  element.show(0);
  return element;
}

/** An event handler whose failure is shown in `place`. */
export function guarded(place, action) {
  return async (...given) => {
    fill(place);
    try {
      await action(...given);
    } catch (error) {
      if (error.name === "AbortError") return;
      fill(place, warning(error.message)).scrollIntoView({ block: "nearest" });
    }
  };
}
