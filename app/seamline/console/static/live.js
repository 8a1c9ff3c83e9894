// Keeps a page true for as long as it is open.

import { pause } from "./api.js";
import { badge, fill, h } from "./dom.js";

const SECONDS = 2;
const ROWS = 50;

/**
 * Fills `place` with `draw(await load())`, and again whenever the answer changes. A failure goes to `page.fail`.
 * Returns a function that asks at once.
 */
export function watch(page, place, load, draw) {
  let [asked, pending, drawn] = [0, 0, null];
  const refresh = async () => {
    const mine = ++asked;
    pending++;
    try {
      const data = await load();
      if (mine !== asked || JSON.stringify(data) === drawn) return;
      drawn = JSON.stringify(data);
      redraw(place, draw(data));
    } catch (error) {
      if (mine === asked) page.fail(error);
    } finally {
      pending--;
    }
  };
  const repeat = async () => {
    for (refresh(); !page.signal.aborted; ) {
      await pause(SECONDS);
      if (!document.hidden && !pending) refresh();
    }
  };
  repeat();
  return refresh;
}

/** Watches a list that `load(rows)` gets the start of. A button called `more` makes it longer. */
export function watchList(page, place, more, load, draw) {
  const rows = () => Math.abs(parseInt(page.query.get("rows"))) || ROWS;
  const onclick = () => {
    page.setQuery({ rows: rows() + ROWS });
    refresh();
  };
  const refresh = watch(page, place, () => load(rows()), (data) =>
    [draw(data), data.hasMore && h("div", { class: "actions" }, h("button", { onclick }, more))]);
  return refresh;
}

function redraw(place, content) {
  const identity = (control) => control.ariaLabel ?? control.href ?? control.textContent;
  const focused = place.contains(document.activeElement) ? identity(document.activeElement) : null;
  fill(place, content);
  if (focused === null) return;
  [...place.querySelectorAll("a, button, input")].find((control) => identity(control) === focused)?.focus({ preventScroll: true });
}

/** A state that may change at any time. During an outage it reads "unknown". */
export const current = (...content) => h("span", { class: "current" }, h("span", {}, content), badge("unknown"));
