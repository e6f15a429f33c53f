// Keyboard shortcuts. The page's help lists them.

import { byId } from "./dom.js";
import * as state from "./state.js";
import { switchTheme } from "./theme.js";
import { resetZoom } from "./zoom.js";

export const showHelp = () => /** @type {HTMLDialogElement} */ (byId("help")).showModal();

export const toggleSidebar = () => state.set({ wide: !state.has("wide") });

/** @param {string} within */
function focusSearch(within) {
  const boxes = [...document.querySelectorAll(`${within} input[type=search]`)];
  const box = boxes.find((each) => each.checkVisibility());
  if (box instanceof HTMLInputElement) box.select();
}

/** @param {string[]} views */
export function listenForKeys(views) {
  /** @type {Record<string, () => void>} */
  const actions = {
    ...Object.fromEntries(views.map((view, index) => [index + 1, () => state.go({ view })])),
    "/": () => focusSearch("main"),
    r: () => focusSearch("aside"),
    s: toggleSidebar,
    t: switchTheme,
    0: resetZoom,
    "?": showHelp,
    Escape: () => state.set({ focus: null }),
  };
  addEventListener("keydown", (event) => {
    const isTyping = document.activeElement?.matches("input[type=search], select");
    const isElsewhere = document.querySelector("dialog[open], :popover-open");
    if (isTyping || isElsewhere || event.ctrlKey || event.metaKey || event.altKey) return;
    if (!Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}
