// The names that have releases; one name's aliases and versions; one alias's history.

import { get, list, releasePath } from "./api.js";
import { badge, empty, fill, h, soft, table } from "./dom.js";
import { watchList } from "./live.js";
import { forbidden } from "./messages.js";
import { deleteAliasButton, promoteButton, rollBackButton } from "./release-actions.js";
import { trends } from "./trends.js";
import { aliasBadges, closeness, labelBadges, modelName, number, percent, releaseAddress, size, when } from "./words.js";

const ACTIONS = { move: "promoted", rollback: "rolled back", delete: "deleted" };
const DELIVERY_TONES = { delivered: "good", failed: "bad" };

const card = (headers, rows, style = "") => h("div", { class: `card ${style}` }, table(headers, rows));
const versionLink = (name, version) => version && h("a", { href: releaseAddress(name, version) }, `version ${version}`);
const controls = (...children) => h("div", { class: "actions compact" }, children);

export function namesPage(page) {
  const place = h("div");
  fill(page.view, h("h1", {}, "Releases"), place);
  watchList(page, place, "Show more names", (rows) => list("v1/releases", rows, page.signal), ({ items }) => (items.length
    ? card(["Name", "Aliases", "Versions", "Latest"], items.map((each) => [
      h("a", { href: releaseAddress(each.name) }, each.name),
      Object.entries(each.aliases).map(([alias, version]) => badge(`${alias} → ${version}`, "good")),
      number(each.versions),
      [versionLink(each.name, each.latest_version), " ", when(each.released_at)],
    ]))
    : empty("No releases yet. Open a ", h("a", { href: "#/jobs?state=succeeded" }, "job that succeeded"), ", and release it.")));
}

export function versionsPage(page, name) {
  const [place, refusal] = [h("div"), forbidden(page.caller, "submit", "promote or roll back")];
  const load = async (rows) => {
    const [versions, moves] = await Promise.all([list(releasePath(name), rows, page.signal), get(releasePath(name, "aliases"), page.signal)]);
    return { ...versions, moves };
  };
  const aliasRow = (move) => [
    h("a", { href: releaseAddress(name, move.alias) }, move.alias),
    versionLink(name, move.version),
    soft(`${ACTIONS[move.action]} `, when(move.moved_at), ` by ${move.moved_by}`),
    controls(!refusal && rollBackButton(page, move, refresh),
      h("a", { class: "button", href: releaseAddress(name, "aliases", move.alias), "aria-label": `History of ${move.alias}` }, "History")),
  ];
  const versionRow = (release) => [
    [versionLink(name, release.version), " ", aliasBadges(release), h("div", { class: "small" }, when(release.created_at))],
    [modelName(release), h("div", {}, labelBadges(release))],
    release.figures.precision,
    release.figures.bundle_bytes && size(release.figures.bundle_bytes),
    percent(release.figures.flop_share),
    [closeness(release.accuracy), closeness(release.baseline_accuracy) && h("div", { class: "soft small" }, `${closeness(release.baseline_accuracy)} to its baseline`)],
    !refusal && controls(promoteButton(page, release, refresh)),
  ];
  fill(page.view, h("h1", {}, name), refusal, place);
  const refresh = watchList(page, place, "Show older versions", load, ({ items, moves }) => [
    h("h2", {}, "Aliases"),
    moves.length ? card(["Alias", "Points to", "Last move", ""], moves.map(aliasRow)) : h("p", { class: "soft" }, "None yet. Promote a version to make one."),
    h("h2", {}, "Versions"),
    trends(items.toReversed()),
    card(["Version", "Model", "Precision", "Bundle", "Accelerated", "Accuracy", ""], items.map(versionRow), "versions"),
  ]);
}

export function historyPage(page, name, alias) {
  const row = (move) => [
    number(move.number),
    ACTIONS[move.action],
    versionLink(name, move.previous_version),
    versionLink(name, move.version),
    move.moved_by,
    when(move.moved_at),
    move.webhook && [badge(move.webhook.state, DELIVERY_TONES[move.webhook.state]), h("div", { class: "soft small" }, move.webhook.detail)],
  ];
  const load = (rows) => list(releasePath(name, "aliases", alias, "history"), rows, page.signal);
  const place = h("div");
  fill(page.view, place);
  const refresh = watchList(page, place, "Show older moves", load, ({ items, items: [latest] }) => [
    h("div", { class: "split" },
      h("div", {},
        h("h1", {}, h("a", { href: releaseAddress(name) }, name), `@${alias}`),
        h("p", { class: "soft" }, latest.version ? ["It points to ", versionLink(name, latest.version), "."] : "It is deleted.")),
      h("div", { class: "actions" },
        forbidden(page.caller, "submit", "roll it back or delete it")
          ?? [rollBackButton(page, latest, refresh), latest.version && deleteAliasButton(page, latest, refresh)])),
    card(["Move", "What", "From", "To", "By", "When", "Webhook"], items.map(row)),
  ]);
}
