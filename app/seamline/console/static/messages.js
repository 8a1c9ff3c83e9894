// What the console says where the API's own words are for programs.

import { h } from "./dom.js";

const ROLES = ["read", "submit", "admin"];
const SUBJECTS = { dims: "", shapes: "the shape of ", values: "the values of " };

/** Of a problem document or a job's error. Its `example` is JSON, and the form has fields for the same. */
export function explain({ detail, example }) {
  const missing = Object.entries(SUBJECTS)
    .flatMap(([kind, subject]) => Object.keys(example?.[kind] ?? {}).map((name) => `${subject}"${name}"`));
  if (!missing.length) return detail;
  return `An engine needs a range for ${new Intl.ListFormat("en").format(missing)}. Fill in a min and a max under Shapes, or add samples.`;
}

/** Null if the caller has the role, and otherwise why they cannot `act`. */
export function forbidden(caller, role, act) {
  if (ROLES.indexOf(caller.role) >= ROLES.indexOf(role)) return null;
  return h("span", { class: "soft small" }, `You cannot ${act}: that needs the role "${role}", and yours is "${caller.role}".`);
}
