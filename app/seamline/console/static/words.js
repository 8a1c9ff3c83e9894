// Figures, written as the reports write them.

import { badge } from "./dom.js";
import { current } from "./live.js";

const TONES = { running: "busy", succeeded: "good", failed: "bad", cancelled: "warn" };

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const shape = (dims) => (dims ? `[${dims.map((dim) => dim ?? "?").join(", ")}]` : "unknown");
export const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const modelName = (job) => job.model_name || job.model_id.slice(0, 12);
export const milliseconds = (ms) => `${Number(ms.toPrecision(4))} ms`;
export const stateBadge = (state) => (hasEnded(state) ? badge(state, TONES[state]) : current(badge(state, TONES[state])));
export const labelBadges = (job) => Object.entries(job.labels).map((pair) => badge(pair.join("="), "label"));
export const hasEnded = (state) => state !== "queued" && state !== "running";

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
