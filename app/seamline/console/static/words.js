// Figures, written as the reports write them.

import { badge, h } from "./dom.js";
import { current } from "./live.js";

const TONES = { running: "busy", succeeded: "good", failed: "bad", cancelled: "warn" };

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const shape = (dims) => (dims ? `[${dims.map((dim) => dim ?? "?").join(", ")}]` : "unknown");
export const when = (time) =>
  h("time", { class: "soft", dateTime: time }, new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }));
export const modelName = (job) => job.model_name || job.model_id.slice(0, 12);
export const milliseconds = (ms) => `${Number(ms.toPrecision(4))} ms`;
export const stateBadge = (state) => (hasEnded(state) ? badge(state, TONES[state]) : current(badge(state, TONES[state])));
export const labelBadges = (job) => Object.entries(job.labels).map((pair) => badge(pair.join("="), "label"));
export const aliasBadges = (release) => release.aliases.map((alias) => badge(alias, "good"));
export const releaseAddress = (...parts) => `#/releases/${parts.map(encodeURIComponent).join("/")}`;
export const cosine = (value) => `${Number(value.toFixed(6))}`;
export const hasEnded = (state) => state !== "queued" && state !== "running";

/** A baseline is NAME@VERSION or a job's id. */
export const baselineLink = (baseline) =>
  h("a", { href: baseline.includes("@") ? releaseAddress(...baseline.split("@")) : `#/jobs/${baseline}` }, baseline);

/** Outputs of integers or text have no cosine. */
export function closeness(accuracy) {
  if (typeof accuracy?.cosine === "number") return `cosine ${cosine(accuracy.cosine)}`;
  return typeof accuracy?.top1_agreement === "number" && `${percent(accuracy.top1_agreement)} agreement`;
}

export function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  if (share > 0.9999 && share < 1) return ">99.99%";
  return `${Number((share * 100).toFixed(2))}%`;
}

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  for (; bytes >= 999.5 && units.length > 1; bytes /= 1024) units.shift();
  return `${Number(bytes.toPrecision(3))} ${units[0]}`;
}
