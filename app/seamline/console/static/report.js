// A report, in a frame. Its signed link is made at each visit and is never the tab's address,
// so the page does not expire, and does not open after signing out.

import { jobPath, signedLink } from "./api.js";
import { fill, h } from "./dom.js";

export const jobReportPage = (page, id) => showReport(page, jobPath(id), `#/jobs/${id}`, "Back to the job");

async function showReport({ view }, owner, href, back) {
  const src = await signedLink(owner, "report.html");
  view.className = "report";
  fill(view, h("p", { class: "small" }, h("a", { href }, `← ${back}`)), h("iframe", { title: "Report", src }));
}
