// The list of jobs, from which two can be chosen to compare.

import { get, pause } from "./api.js";
import { empty, fill, guarded, h, soft, table } from "./dom.js";
import { hasEnded, labelBadges, modelName, percent, stateBadge, when } from "./words.js";

const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];

/** `chooser` gives a row its checkbox. */
export function jobsTable(jobs, chooser) {
  const rows = jobs.map((job) => [
    [chooser && [chooser(job), " "], h("a", { href: `#/jobs/${job.id}` }, modelName(job)), job.kind === "plan" && soft(" plan")],
    [stateBadge(job.state), job.state === "running" && soft(` ${Math.round(job.progress * 100)}%`)],
    job.summary && percent(job.summary.flop_share),
    job.summary?.engines,
    labelBadges(job),
    soft(when(job.created_at)),
  ]);
  return h("div", { class: "card" }, table(["Model", "State", "Accelerated", "Engines", "Labels", "Created"], rows));
}

export async function jobsPage({ view, signal }) {
  let [jobs, cursor, listing] = [[], null, 0];
  const chosen = new Set();
  const [list, problem] = [h("div"), h("div")];

  const load = guarded(problem, async (from) => {
    const query = new URLSearchParams(label.value.trim() ? { label: label.value.trim() } : {});
    if (state.value) query.set("state", state.value);
    if (from) query.set("cursor", from);
    const mine = ++listing;
    const page = await get(`v1/jobs?${query}`, signal);
    if (mine !== listing) return;
    [jobs, cursor] = [[...(from ? jobs : []), ...page.items], page.next_cursor];
    draw();
  });
  const state = h("select", { "aria-label": "State", onchange: () => load() },
    new Option("Any state", ""), STATES.map((name) => new Option(name)));
  const label = h("input", { type: "search", placeholder: "label=value", "aria-label": "Label", onchange: () => load() });
  const older = h("button", { hidden: true, onclick: () => load(cursor) }, "Show older jobs");
  // Ids sort by time, so the earlier job comes first.
  const compare = h("button", { disabled: true, onclick: () => (location.hash = `#/compare/${[...chosen].sort().join("/")}`) },
    "Compare two");

  const chooser = (job) => h("input", {
    type: "checkbox",
    checked: chosen.has(job.id),
    disabled: !job.summary,
    "aria-label": `Compare ${job.id}`,
    onchange: () => {
      if (!chosen.delete(job.id)) chosen.add(job.id);
      compare.disabled = chosen.size !== 2;
    },
  });
  const draw = () => {
    const none = state.value || label.value ? "No job matches." : ["No jobs yet. ", h("a", { href: "#/" }, "Compile a model")];
    fill(list, jobs.length ? jobsTable(jobs, chooser) : empty(none));
    older.hidden = !cursor;
  };

  fill(view, h("div", { class: "split" }, h("h1", {}, "Jobs"), state, label, compare), problem, list,
    h("div", { class: "actions" }, older));
  await load();
  for (await pause(2); !signal.aborted; await pause(2)) {
    if (jobs.every((job) => hasEnded(job.state))) continue;
    const newest = await get("v1/jobs", signal).catch(() => ({ items: [] }));
    const fresh = new Map(newest.items.map((job) => [job.id, job]));
    jobs = jobs.map((job) => fresh.get(job.id) ?? job);
    draw();
  }
}
