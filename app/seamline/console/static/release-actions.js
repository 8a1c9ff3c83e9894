// The buttons that change releases and aliases. Each change of an alias names the version that the user saw it at.

import { change, create, get, newKey, releaseNames, releasePath } from "./api.js";
import { ask } from "./dialog.js";
import { field, fill, h, suggesting } from "./dom.js";
import { forbidden } from "./messages.js";
import { releaseAddress } from "./words.js";

const button = (page, text, open, label = text) =>
  h("button", { "aria-label": label, onclick: () => Promise.resolve(open()).catch(page.fail) }, `${text}…`);
const expecting = (version) => (version ? { "If-Match": `"${version}"` } : { "If-None-Match": "*" });
const typedName = (value) => h("input", { required: true, autocomplete: "off", autocapitalize: "none", value });

export const releaseButton = (page, job) => button(page, "Release", async () => {
  const names = (await releaseNames(page.signal)).map((each) => each.name);
  const name = typedName(job.baseline_release?.split("@")[0] ?? "");
  ask(page, {
    title: "Release this job",
    content: [
      h("p", { class: "soft" }, "It becomes the next version of the name, and is kept until you delete it. No alias moves."),
      field("Name, like search-encoder", name), suggesting(name, names),
    ],
    verb: "Release",
    action: async () => {
      const release = await create("v1/releases", { name: name.value.trim(), job_id: job.id });
      page.go(releaseAddress(release.name, release.version));
    },
  });
});

export const promoteButton = (page, { name, version, baseline }, done) => button(page, "Promote", async () => {
  const moves = await get(releasePath(name, "aliases"), page.signal);
  const versions = new Map(moves.map((move) => [move.alias, move.version]));
  const [alias, effect] = [typedName(versions.has("production") || !moves.length ? "production" : moves[0].alias), h("div", { role: "status" })];
  let key;
  alias.oninput = () => {
    const [chosen, now] = [alias.value.trim(), versions.get(alias.value.trim())];
    key = newKey();
    if (!chosen) return fill(effect);
    if (!now) return fill(effect, h("p", {}, `This makes the alias ${chosen}, at version ${version}.`));
    if (now === version) return fill(effect, h("p", {}, `${chosen} already points to this version.`));
    fill(effect,
      h("p", {}, `${chosen} moves from version ${now} to version ${version}.`),
      baseline !== `${name}@${now}` && h("p", { class: "warn" }, `Version ${version} was not gated against version ${now}.`));
  };
  alias.oninput();
  ask(page, {
    title: `Promote ${name}@${version}`,
    content: [field("Alias", alias), suggesting(alias, [...versions.keys()]), effect],
    verb: "Promote",
    action: async () => {
      const chosen = alias.value.trim();
      // Either would change the request's path.
      if (/^\.*$|\//.test(chosen)) throw new Error("An alias begins with a letter, and has no slash.");
      await change("PUT", releasePath(name, "aliases", chosen), { version }, { ...expecting(versions.get(chosen)), "Idempotency-Key": key });
      done();
    },
  });
}, `Promote version ${version}`);

/** `move` is the alias's latest. */
function aliasChange(page, move, method, path, done, words) {
  const headers = { ...expecting(move.version), "Idempotency-Key": newKey() };
  ask(page, { ...words, action: () => change(method, releasePath(move.name, "aliases", move.alias, ...path), undefined, headers).then(done) });
}

export const rollBackButton = (page, move, done) => move.rollback_version && button(page, "Roll back", () =>
  aliasChange(page, move, "POST", ["rollback"], done, {
    title: `Roll back ${move.name}@${move.alias}`,
    content: h("p", {}, `${move.alias} ${move.version ? `moves from version ${move.version} back to` : "comes back, at"} version ${move.rollback_version}.`),
    verb: "Roll back",
  }), `Roll back ${move.alias}`);

export const deleteAliasButton = (page, move, done) => forbidden(page.caller, "admin", "delete it") ?? button(page, "Delete", () =>
  aliasChange(page, move, "DELETE", [], done, {
    title: `Delete ${move.name}@${move.alias}`,
    content: h("p", {}, "Whatever downloads by this alias will fail. Its history stays, and rolling back restores it."),
    verb: "Delete",
  }));

export const deleteVersionButton = (page, { name, version }) => forbidden(page.caller, "admin", "delete it") ?? button(page, "Delete", () =>
  ask(page, {
    title: `Delete ${name}@${version}`,
    content: h("p", {}, "No alias can roll back to it afterwards. Its job, model and samples stay until they expire like any others."),
    verb: "Delete",
    action: async () => {
      await change("DELETE", releasePath(name, version));
      page.go("#/releases");
    },
  }));
