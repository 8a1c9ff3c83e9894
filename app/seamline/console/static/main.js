// Chooses the page by the address's fragment. A page's signal aborts its requests when the user leaves it.

import { get, service } from "./api.js";
import { comparePage } from "./compare.js";
import { field, fill, h, warning } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { newJobPage } from "./new-job.js";
import { releasePage } from "./release.js";
import { historyPage, namesPage, versionsPage } from "./releases.js";
import { jobReportPage, releaseReportPage } from "./report.js";
import { forget, forgetAll, keep, recall } from "./session.js";
import { workersPage } from "./workers.js";

const PAGES = [
  [/^\/jobs$/, jobsPage],
  [/^\/jobs\/([^/]+)$/, jobPage],
  [/^\/jobs\/([^/]+)\/report$/, jobReportPage],
  [/^\/compare\/([^/]+)\/([^/]+)$/, comparePage],
  [/^\/releases$/, namesPage],
  [/^\/releases\/([^/]+)$/, versionsPage],
  [/^\/releases\/([^/]+)\/aliases\/([^/]+)$/, historyPage],
  [/^\/releases\/([^/]+)\/([^/]+)$/, releasePage],
  [/^\/releases\/([^/]+)\/([^/]+)\/report$/, releaseReportPage],
  [/^\/workers$/, workersPage],
  [/^(?:\/again\/([^/]+)$)?/, newJobPage],
];
const [main, signOut, outage] = ["main", "#sign-out", "#outage"].map((selector) => document.querySelector(selector));
let visit = new AbortController();

/** Ends the present page's requests, and shows `content` in its place. */
function replacePage(...content) {
  visit.abort();
  visit = new AbortController();
  showOutage(null);
  fill(main, content);
  signOut.hidden = !recall("key");
}

async function route() {
  // Each visit draws into an element of its own, so a late answer cannot land on the next page.
  const view = h("div");
  replacePage(view);
  const { signal } = visit;
  const fail = (error) => {
    if (!signal.aborted) replacePage(warning(error.message), h("div", { class: "actions" }, h("button", { onclick: route }, "Try again")));
  };
  const [path, search] = (location.hash.slice(1) || "/").split("?");
  const query = new URLSearchParams(search);
  // What a page keeps in the address, Back and a reload bring back.
  const setQuery = (values) => {
    for (const [name, value] of Object.entries(values)) value ? query.set(name, value) : query.delete(name);
    if (!signal.aborted) history.replaceState(null, "", `#${path}${query.size ? `?${query}` : ""}`);
  };
  const go = (address) => signal.aborted || location.assign(address);
  const [pattern, page] = PAGES.find(([pattern]) => pattern.test(path));
  for (const link of document.querySelectorAll("nav a:not([id])")) {
    link.ariaCurrent = link.hash === `#/${path.split("/")[1]}` ? "page" : null;
  }
  try {
    const caller = await get("v1/me", signal).catch((error) => {
      if (error.status === 403 && recall("key")) askForKey(error);
      throw error;
    });
    fill(signOut, `Sign out of ${caller.project}`);
    const parts = path.match(pattern).slice(1).map((part) => part && decodeURIComponent(part));
    await page({ view, signal, caller, query, setQuery, go, fail }, ...parts);
  } catch (error) {
    fail(error);
  }
}

/** What was typed is kept, since a token may expire in the middle of a form. */
function askForKey(problem) {
  const complaint = problem && recall("key") && warning(problem.message);
  const key = h("input", {
    type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*", title: "Paste the key or token alone, without spaces.",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    keep("key", key.value.trim());
    route();
  };
  forget("key");
  fill(signOut, "Sign out");
  replacePage(h("form", { class: "card pad narrow", onsubmit },
    h("h1", {}, "Sign in"),
    h("p", { class: "soft" }, "This service needs a key or a token. It is kept in this tab until you close it."),
    field("Key or token", key),
    complaint,
    h("div", { class: "actions" }, h("button", { class: "primary" }, "Sign in"))));
}

function showOutage(problem) {
  const text = problem ? `${problem.message} This page may be out of date. Trying again…` : "";
  if (outage.textContent !== text) outage.textContent = text;
  document.body.classList.toggle("outage", Boolean(problem));
}

service.addEventListener("refused", (event) => askForKey(event.detail));
service.addEventListener("outage", (event) => showOutage(event.detail));
signOut.onclick = (event) => {
  event.preventDefault();
  forgetAll();
  askForKey();
};
// A file that misses its target would otherwise replace the console.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (event.target.type !== "file" && event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
addEventListener("hashchange", route);
// Back may bring a page out of the browser's memory as it was before signing out.
addEventListener("pageshow", (event) => event.persisted && route());
route();
