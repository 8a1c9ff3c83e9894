// The list of jobs, from which two can be chosen to compare. What the user chose is in the address.

import { list } from "./api.js";
import { empty, fill, h, soft, table, warning } from "./dom.js";
import { watchList } from "./live.js";
import { labelBadges, modelName, percent, stateBadge, when } from "./words.js";

const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

/** `chooser` gives a row its checkbox. */
export function jobsTable(jobs, chooser) {
  const rows = jobs.map((job) => [
    [chooser && [chooser(job), " "], h("a", { href: `#/jobs/${job.id}` }, modelName(job)), job.kind === "plan" && soft(" plan")],
    [stateBadge(job.state), job.state === "running" && soft(` ${Math.round(job.progress * 100)}%`)],
    job.summary && percent(job.summary.flop_share),
    job.summary?.engines,
    labelBadges(job),
    when(job.created_at),
  ]);
  return h("div", { class: "card" }, table(["Model", "State", "Accelerated", "Engines", "Labels", "Created"], rows));
}

export function jobsPage(page) {
  const { query } = page;
  const chosen = () => query.get("chosen")?.split(" ") ?? [];
  const set = (values) => {
    page.setQuery(values);
    compare.disabled = chosen().length !== 2;
    refresh();
  };
  const filter = (name) => (event) => set({ [name]: event.target.value.trim(), rows: null, chosen: null });

  const state = h("select", { "aria-label": "State", onchange: filter("state") },
    new Option("Any state", ""), STATES.map((name) => new Option(name, name, false, name === query.get("state"))));
  const label = h("input", {
    type: "search", placeholder: "label=value", "aria-label": "Label", value: query.get("label") ?? "", onchange: filter("label"),
  });
  // Ids sort by time, so the earlier job comes first.
  const compare = h("button", { disabled: chosen().length !== 2, onclick: () => (location.hash = `#/compare/${chosen().sort().join("/")}`) },
    "Compare two");
  const chooser = (job) => h("input", {
    type: "checkbox",
    checked: chosen().includes(job.id),
    disabled: !job.summary,
    "aria-label": `Compare ${job.id}`,
    onchange: (event) => set({ chosen: (event.target.checked ? [...chosen(), job.id] : chosen().filter((id) => id !== job.id)).join(" ") }),
  });

  const load = async (rows) => {
    const filters = [...query].filter(([name]) => name === "state" || name === "label");
    try {
      return { ...(await list("v1/jobs", rows, page.signal, filters)), filters };
    } catch (error) {
      if (error.status !== 422) throw error;
      return { complaint: error.message };
    }
  };
  const draw = ({ items, filters, complaint }) => {
    if (complaint) return warning(complaint);
    if (!items.length) return empty(filters.length ? "No job matches." : ["No jobs yet. ", h("a", { href: "#/" }, "Compile a model")]);
    return jobsTable(items, chooser);
  };

  const place = h("div");
  fill(page.view, h("div", { class: "split" }, h("h1", {}, "Jobs"), state, label, compare), place);
  const refresh = watchList(page, place, "Show older jobs", load, draw);
}
