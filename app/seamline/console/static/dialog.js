// Asks before something is changed.

import { fill, guarded, h } from "./dom.js";

/** `action` runs when the user agrees. If it fails, the dialog stays open with the reason and with what was typed. */
export function ask(page, { title, content, verb, action }) {
  const [problem, agree] = [h("div"), h("button", { class: "primary" }, verb)];
  const attempt = guarded(problem, async () => {
    agree.disabled = true;
    try {
      await action();
      dialog.close();
    } catch (error) {
      // What the user agreed to no longer holds, so they must see the page again.
      agree.hidden = error.status === 412;
      if (agree.hidden) error.message = `Someone else was first. ${error.message}`;
      throw error;
    } finally {
      agree.disabled = false;
    }
  });
  const onsubmit = (event) => {
    event.preventDefault();
    attempt();
  };
  const dialog = h("dialog", { class: "card pad", "aria-label": title, onclose: () => dialog.remove() });
  fill(dialog, h("form", { onsubmit },
    h("h1", {}, title), content, problem,
    h("div", { class: "actions" }, agree, h("button", { type: "button", onclick: () => dialog.close() }, "Close"))));
  page.view.append(dialog);
  dialog.showModal();
}
