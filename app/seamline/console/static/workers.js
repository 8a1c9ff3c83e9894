// The live workers.

import { get } from "./api.js";
import { badge, code, empty, fill, h, soft, table } from "./dom.js";
import { current, watch } from "./live.js";
import { size, when } from "./words.js";

export function workersPage(page) {
  const place = h("div");
  fill(page.view, h("h1", {}, "Workers"), place);
  watch(page, place, () => get("v1/workers", page.signal), (workers) => (workers.length
    ? h("div", { class: "card" }, table(["Worker", "State", "Jobs", "GPU", "Backends", "Started"], workers.map(row)))
    : empty("No worker is alive, so jobs wait. Start one with ", code("seamline worker"), ".")));
}

const row = (worker) => [
  [worker.host, h("br"), soft(code(worker.id))],
  current(worker.draining ? badge("draining", "warn") : worker.running ? badge("busy", "busy") : badge("idle", "good")),
  `${worker.running} of ${worker.slots}`,
  worker.device ? `${worker.device.name} (${worker.device.capability}, ${size(worker.device.memory_bytes)})` : "none",
  worker.backends.map(({ name, version }) => h("div", {}, name, " ", soft(version))),
  when(worker.started_at),
];
