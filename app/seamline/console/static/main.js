// Chooses the page by the address's fragment. A page's signal aborts its requests when the user leaves it.

import { get, hasKey, setKey } from "./api.js";
import { comparePage } from "./compare.js";
import { field, fill, h, warning } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { newJobPage } from "./new-job.js";
import { workersPage } from "./workers.js";

const PAGES = [
  [/^\/jobs$/, jobsPage],
  [/^\/jobs\/([^/]+)$/, jobPage],
  [/^\/compare\/([^/]+)\/([^/]+)$/, comparePage],
  [/^\/workers$/, workersPage],
  [/^(?:\/again\/([^/]+)$)?/, newJobPage],
];
const signOut = document.querySelector("#sign-out");
let visit = new AbortController();

async function route() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const path = location.hash.slice(1) || "/";
  const [pattern, page] = PAGES.find(([pattern]) => pattern.test(path));
  // Each visit draws into an element of its own, so a late answer cannot land on the next page.
  const view = h("div");
  fill(document.querySelector("main"), view);
  for (const link of document.querySelectorAll("nav a:not([id])")) {
    link.ariaCurrent = link.hash === `#${path}` ? "page" : null;
  }
  signOut.hidden = true;
  try {
    const caller = await get("v1/me", signal);
    fill(signOut, `Sign out of ${caller.project}`).hidden = !hasKey();
    await page({ view, signal, maySubmit: caller.role !== "read" }, ...path.match(pattern).slice(1));
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 401) fill(view, signInForm(hasKey() && error.message));
    else view.append(warning(error.message));
  }
}

function signInForm(complaint) {
  const key = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const onsubmit = (event) => {
    event.preventDefault();
    setKey(key.value.trim());
    route();
  };
  setKey(null);
  return h("form", { class: "card pad narrow", onsubmit },
    h("h1", {}, "Sign in"),
    h("p", { class: "soft" }, "This service needs a key or a token. It is kept in this tab until you close it."),
    field("Key or token", key),
    complaint && warning(complaint),
    h("div", { class: "actions" }, h("button", { class: "primary" }, "Sign in")));
}

signOut.onclick = (event) => {
  event.preventDefault();
  setKey(null);
  route();
};
// A file that misses its target would otherwise replace the console.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (event.target.type !== "file" && event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
addEventListener("hashchange", route);
route();
