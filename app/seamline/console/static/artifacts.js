// The artifacts of a job or a release, to download.

import { signedLink } from "./api.js";
import { guarded, h, table } from "./dom.js";
import { size } from "./words.js";

export function artifactsCard(owner, artifacts) {
  const problem = h("div");
  // The tab never goes to the link, which in its history would outlast signing out.
  const download = (name) => guarded(problem, async () => h("a", { href: await signedLink(owner, name), download: name }).click());
  const rows = artifacts.map(({ name, size: bytes, sha256 }) => [
    h("button", { class: "link", onclick: download(name) }, name),
    size(bytes),
    h("code", { class: "soft", title: sha256 }, `${sha256.slice(0, 10)}…`),
  ]);
  return [h("h2", {}, "Artifacts"), problem, h("div", { class: "card" }, table(["File", "Size", "SHA-256"], rows, false))];
}
