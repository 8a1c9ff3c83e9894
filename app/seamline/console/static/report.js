// A report, in a frame. Its signed link is made at each visit and is never the tab's address,
// so the page does not expire, and does not open after signing out.

import { jobPath, releasePath, signedLink } from "./api.js";
import { fill, h } from "./dom.js";
import { releaseAddress } from "./words.js";

export const jobReportPage = (page, id) => showReport(page, jobPath(id), `#/jobs/${id}`, "Back to the job");
export const releaseReportPage = (page, name, version) =>
  showReport(page, releasePath(name, version), releaseAddress(name, version), "Back to the release");

async function showReport({ view }, owner, href, back) {
  const src = await signedLink(owner, "report.html");
  view.className = "report";
  fill(view, h("p", { class: "small" }, h("a", { href }, `← ${back}`)), h("iframe", { title: "Report", src }));
}
