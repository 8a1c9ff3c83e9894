// One job: its progress and log while it runs, then its result and artifacts.

import { change, events, get, jobPath } from "./api.js";
import { artifactsCard } from "./artifacts.js";
import { candidatesCard } from "./candidates.js";
import { badge, bar, code, fact, fill, guarded, h, soft, table, warning } from "./dom.js";
import { explain, forbidden } from "./messages.js";
import { releaseButton } from "./release-actions.js";
import { baselineLink, count, hasEnded, labelBadges, milliseconds, modelName, number, percent, stateBadge, when } from "./words.js";

const STAGES = ["load", "normalise", "analyse", "rewrite", "partition", "profile", "build", "verify", "measure", "package"];
const LOG_LINES = 2000;
const LARGEST_REPORT_READ = 2 ** 25;

export async function jobPage(page, id) {
  const { view, signal, caller } = page;
  let job = await get(jobPath(id), signal);
  const [state, actions, problem, body] = [h("span"), h("div", { class: "actions" }), h("div"), h("div")];
  const log = h("div", { class: "card pad log", role: "log", tabIndex: 0 });
  fill(view,
    h("div", { class: "split" },
      h("div", {},
        h("h1", {}, modelName(job), " ", state),
        h("p", { class: "soft small" }, code(job.id), ` · ${job.kind} · `, when(job.created_at), " ", labelBadges(job))),
      actions),
    problem, body, h("h2", {}, "Log"), log);

  const showResult = async () => {
    const artifacts = await get(`${jobPath(id)}/artifacts`, signal);
    const isLight = artifacts.some((file) => file.name === "report.json" && file.size < LARGEST_REPORT_READ);
    const report = isLight && job.kind === "compile" ? await get(`${jobPath(id)}/report`, signal) : null;
    fill(state, stateBadge(job.state));
    fill(actions,
      forbidden(caller, "submit", "run it again or release it") ?? [
        h("a", { class: "button", href: `#/again/${job.id}` }, "Run again…"),
        job.state === "succeeded" && job.kind === "compile" && releaseButton(page, job),
      ],
      job.summary && h("a", { class: "button primary", href: `#/jobs/${job.id}/report` }, "Open the report"));
    fill(body,
      job.error && warning(explain(job.error)),
      job.summary && summary(job, report),
      artifacts.length > 0 && artifactsCard(jobPath(id), artifacts));
  };

  const progress = hasEnded(job.state) ? null : progressCard();
  if (progress) {
    const cancel = guarded(problem, () => change("POST", `${jobPath(id)}/cancel`));
    fill(state, stateBadge(job.state));
    fill(actions, forbidden(caller, "submit", "cancel it") ?? h("button", { onclick: cancel }, "Cancel"));
    fill(body, progress.element);
  } else {
    await showResult();
  }
  for await (const event of events(id, signal)) {
    append(log, event);
    if (hasEnded(event.state)) break;
    if (progress) fill(state, stateBadge(event.state));
    progress?.show(event);
  }
  if (progress) {
    job = await get(jobPath(id), signal);
    await showResult();
  }
}

function progressCard() {
  const [message, meter] = [h("p", { role: "status" }, "Waiting."), bar("Job")];
  const stages = STAGES.map((stage) => h("li", {}, stage));
  let reached = -1;
  const show = (event) => {
    fill(message, event.message);
    meter.show(event.progress);
    // Stages may interleave, but only a new attempt begins again.
    reached = event.type === "state" ? -1 : Math.max(reached, STAGES.indexOf(event.stage));
    for (const [index, item] of stages.entries()) {
      item.className = index < reached ? "past" : "";
      item.ariaCurrent = index === reached ? "step" : null;
    }
  };
  return { element: h("div", { class: "card pad" }, message, meter, h("ol", { class: "stages" }, stages)), show };
}

function append(log, event) {
  const time = new Date(event.at).toLocaleTimeString("en-GB");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  log.append(h("div", {}, soft(time), soft(event.type === "progress" ? event.stage : event.state), h("span", {}, event.message)));
  if (log.childElementCount > LOG_LINES) log.firstChild.remove();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function summary(job, report) {
  const { summary, kind, started_at, ended_at, reused_from } = job;
  const { verification, measurement } = report ?? {};
  const executed = verification?.engines_executed ? "engines executed" : "engines built, not executed";
  const level = verification?.level ? `${verification.level} level; ` : "";
  const seconds = (new Date(ended_at) - new Date(started_at ?? ended_at)) / 1000;
  return [
    h("p", { class: "verdict" }, summary.verdict),
    h("dl", { class: "facts" },
      fact("Work accelerated", percent(summary.flop_share), "by FLOPs"),
      fact(kind === "plan" ? "Engines expected" : "Engines", number(summary.engines), `in ${count(summary.partitions, "partition")}`),
      fact("Fallbacks", number(summary.fallback_nodes), `of ${count(summary.nodes, "node")}`),
      verification && fact("Verification", verification.outcome, summary.engines > 0 && level + executed),
      measurement && fact("Latency, p50", milliseconds(measurement.latency.p50_ms),
        `on ${measurement.device.name}; ONNX Runtime takes ${milliseconds(measurement.baseline.p50_ms)}`),
      fact("Took", `${seconds.toFixed(1)} s`, reused_from && "an earlier job's result")),
    kind === "compile" && verificationCard(report),
    summary.advice.length > 0 && h("div", { class: "card pad advice" },
      h("h3", {}, "What to do next"), h("ul", {}, summary.advice.map((advice) => h("li", {}, advice)))),
    report?.gates.length > 0 && gatesCard(job, report.gates),
    report?.choice && candidatesCard(report),
  ];
}

function gatesCard({ id, baseline_id, baseline_release }, gates) {
  const rows = gates.map(({ gate, passed, detail }) => [code(gate), passed ? badge("passed", "good") : badge("failed", "bad"), detail]);
  return [
    h("h2", {}, "Gates"),
    baseline_id && h("p", { class: "soft" },
      "The baseline was ", baselineLink(baseline_release ?? baseline_id), ". ", h("a", { href: `#/compare/${baseline_id}/${id}` }, "See what changed")),
    h("div", { class: "card gates" }, table(["Gate", "Result", "Why"], rows)),
  ];
}

function verificationCard(report) {
  if (!report) return h("p", { class: "soft" }, "The report is too large to read here. Open it to see what was verified.");
  const { outcome, detail, limitations = [] } = report.verification;
  const engines = report.partitions.filter((part) => part.verification && part.executor !== "onnxruntime");
  const levels = engines.map((part) => `${part.id} at ${part.verification.level} level`);
  return h("div", { class: "card pad advice" },
    h("h3", { class: { passed: "", failed: "bad" }[outcome] ?? "warn" }, `Verification: ${outcome}`),
    h("p", {}, detail),
    levels.length > 0 && h("p", { class: "soft small" }, `Verified: ${levels.join(", ")}.`),
    limitations.length > 0 && h("ul", {}, limitations.map((limitation) => h("li", { class: "warn" }, limitation))));
}
