// One release, by its version or by an alias: its figures, artifacts and provenance.

import { get, parseJson, releasePath } from "./api.js";
import { artifactsCard } from "./artifacts.js";
import { code, fact, fill, h, soft } from "./dom.js";
import { watch } from "./live.js";
import { forbidden } from "./messages.js";
import { deleteVersionButton, promoteButton } from "./release-actions.js";
import { aliasBadges, baselineLink, closeness, count, labelBadges, milliseconds, percent, releaseAddress, size, when } from "./words.js";

export function releasePage(page, name, versionOrAlias) {
  const place = h("div");
  const provenances = new Map();
  const load = async () => {
    const release = await get(releasePath(name, versionOrAlias), page.signal);
    const path = releasePath(name, release.version, "provenance");
    if (!provenances.has(path)) provenances.set(path, await get(path, page.signal, String));
    return { release, provenance: provenances.get(path) };
  };
  const against = new URLSearchParams({ against: `${name}@${versionOrAlias}` });
  fill(page.view, place);
  const refresh = watch(page, place, load, ({ release, provenance }) => [
    h("div", { class: "split" },
      h("div", {},
        h("h1", {}, h("a", { href: releaseAddress(name) }, name), `@${release.version} `, aliasBadges(release)),
        h("p", { class: "soft small" }, when(release.created_at), " ", labelBadges(release))),
      h("div", { class: "actions" },
        forbidden(page.caller, "submit", "promote or delete it") ?? [
          !release.aliases.length && deleteVersionButton(page, release),
          h("a", { class: "button", href: `#/again/${release.job_id}?${against}` }, "Compile against it…"),
          promoteButton(page, release, refresh),
        ],
        h("a", { class: "button primary", href: releaseAddress(name, release.version, "report") }, "Open the report"))),
    facts(release),
    // By version, so that a file is the one whose hash is shown even if the alias has just moved.
    artifactsCard(releasePath(name, release.version), release.artifacts),
    provenanceCard(provenance),
  ]);
}

function facts({ figures, accuracy, baseline, baseline_accuracy }) {
  return h("dl", { class: "facts" },
    figures.bundle_bytes && fact("Bundle", size(figures.bundle_bytes), figures.precision),
    fact("Work accelerated", percent(figures.flop_share), `in ${count(figures.engines, "engine")}`),
    fact("Verification", figures.verification, closeness(accuracy)),
    baseline && fact("Gate", "passed", [closeness(baseline_accuracy), " against ", baselineLink(baseline)]),
    figures.latency_ms && fact("Latency, p50", milliseconds(figures.latency_ms), `on ${figures.device}`));
}

/** Saved as it came: JavaScript would write 2.0 as 2, and the hash of the options would no longer hold. */
function provenanceCard(text) {
  const provenance = parseJson(text);
  const job = (id) => id && h("a", { href: `#/jobs/${id}` }, code(id));
  const file = (source) => source && [source.name, " ", soft(size(source.size)), h("br"), code(source.sha256)];
  const pairs = [
    ["Released by", provenance.created_by],
    ["Job", [job(provenance.job_id), soft(` by ${provenance.submitted_by}`)]],
    ["Built by", job(provenance.reused_from)],
    ["Model", file(provenance.model)],
    ["Samples", file(provenance.samples)],
    ["Calibration set", file(provenance.calibration)],
    ["Options", h("details", {}, h("summary", {}, code(provenance.options_sha256)), code(JSON.stringify(provenance.options)))],
    ...provenance.toolchains.map((toolchain) => [toolchain.backend, toolchain.loads_on]),
    ["Versions", Object.entries(provenance.versions).map((pair) => pair.join("\u00a0")).join(" · ")],
  ];
  return [
    h("h2", {}, "Provenance"),
    h("p", {}, h("a", { href: `data:application/json,${encodeURIComponent(text)}`, download: "provenance.json" }, "provenance.json")),
    h("div", { class: "card pad" },
      h("dl", { class: "pairs" }, pairs.filter(([, value]) => value).map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]))),
  ];
}
