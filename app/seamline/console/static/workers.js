// The live workers.

import { get, pause } from "./api.js";
import { badge, code, empty, fill, h, soft, table } from "./dom.js";
import { size, when } from "./words.js";

export async function workersPage({ view, signal }) {
  for (; ; await pause(5)) {
    const rows = (await get("v1/workers", signal)).map((worker) => [
      [worker.host, h("br"), soft(code(worker.id))],
      worker.draining ? badge("draining", "warn") : worker.running ? badge("busy", "busy") : badge("idle", "good"),
      `${worker.running} of ${worker.slots}`,
      worker.device ? `${worker.device.name} (${worker.device.capability}, ${size(worker.device.memory_bytes)})` : "none",
      worker.backends.map(({ name, version }) => h("div", {}, name, " ", soft(version))),
      soft(when(worker.started_at)),
    ]);
    fill(view,
      h("h1", {}, "Workers"),
      rows.length
        ? h("div", { class: "card" }, table(["Worker", "State", "Jobs", "GPU", "Backends", "Started"], rows))
        : empty("No worker is alive, so jobs wait. Start one with ", code("seamline worker"), "."));
  }
}
