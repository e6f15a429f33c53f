// Controls, each bound to a key of the URL.

import { element, icon, input, render } from "./dom.js";
import { live } from "./live.js";
import { focusedRun, selection } from "./selection.js";
import * as state from "./state.js";
import { isZoomed, resetZoom } from "./zoom.js";

/**
 * @param {string} selector
 * @param {Part[]} parts
 * @returns {Part}
 */
export function row(selector, ...parts) {
  const node = element(selector, {}, ...parts.map((part) => part.node));
  const update = () => {
    for (const part of parts) part.update();
  };
  return { node, update };
}

/**
 * A part that is hidden unless it applies.
 * @param {() => unknown} applies
 * @param {Part} part
 * @returns {Part}
 */
export function when(applies, part) {
  const update = () => {
    part.node.hidden = !applies();
    if (!part.node.hidden) part.update();
  };
  return { node: part.node, update };
}

/**
 * @param {HTMLElement} node
 * @returns {Part}
 */
export const fixed = (node) => ({ node, update() {} });

export const spacer = () => fixed(element("span.spacer"));

/**
 * @param {string} key
 * @param {string} placeholder
 */
export function search(key, placeholder) {
  const box = input("search", {
    placeholder,
    "aria-label": placeholder,
    spellcheck: false,
    oninput: () => state.set({ [key]: box.value || null }),
  });
  const update = () => {
    if (box.value !== state.get(key)) box.value = state.get(key);
  };
  return { node: element("label.search", {}, icon("search"), box), box, update };
}

/**
 * @param {string} label
 * @param {() => Option[]} options
 * @param {() => string} value
 * @param {(value: string) => void} onChoose
 * @returns {Part}
 */
export function menu(label, options, value, onChoose) {
  const select = /** @type {HTMLSelectElement} */ (
    element("select", { "aria-label": label, onchange: () => onChoose(select.value) })
  );
  const update = () => {
    const now = options();
    render(select, now, () => now.map(([value, text]) => element("option", { value }, text)));
    if (select.value !== value()) select.value = value();
  };
  return { node: element("label.field", {}, element("span", {}, label), select), update };
}

/**
 * A menu whose first option is the default.
 * @param {string} key
 * @param {string} label
 * @param {() => Option[]} options
 */
export function choice(key, label, options) {
  const value = () => {
    const values = options().map(([each]) => each);
    return values.includes(state.get(key)) ? state.get(key) : (values[0] ?? "");
  };
  return { ...menu(label, options, value, (each) => state.set({ [key]: each || null })), value };
}

/**
 * @param {string} label
 * @param {() => boolean} isOn
 * @param {() => void} onPress
 * @param {string} [symbol] An icon to show in place of the label.
 * @returns {Part}
 */
export function pressable(label, isOn, onPress, symbol) {
  const node = symbol
    ? element("button.quiet", { title: label, "aria-label": label, onclick: onPress }, icon(symbol))
    : element("button", { onclick: onPress }, label);
  return { node, update: () => node.setAttribute("aria-pressed", String(isOn())) };
}

/**
 * @param {string} key
 * @param {string} label
 */
export const toggle = (key, label) =>
  pressable(
    label,
    () => state.has(key),
    () => state.set({ [key]: !state.has(key) }),
  );

/**
 * Buttons of which one is on. The first is the default.
 * @param {string} key
 * @param {Option[]} options
 */
export const segments = (key, options) =>
  row(
    "span.segments",
    ...options.map(([value, label], index) =>
      pressable(
        label,
        () => state.get(key, options[0][0]) === value,
        () => state.set({ [key]: index ? value : null }),
      ),
    ),
  );

export const zoomReset = () =>
  when(isZoomed, fixed(element("button.accent", { onclick: resetZoom }, "Reset zoom")));

/** The menu of a view of one run. */
export function runMenu() {
  /** @returns {Option[]} */
  const options = () =>
    live.runs
      .filter((run) => run === focusedRun() || selection.runs.includes(run))
      .map((run) => [run.name, run.name]);
  const choose = (/** @type {string} */ focus) => state.set({ focus, rank: null });
  return menu("Run", options, () => focusedRun()?.name ?? "", choose);
}

/**
 * A link that saves a file.
 * @param {string} label
 * @param {() => string} url
 * @returns {Part}
 */
export function download(label, url) {
  const node = element("a.button", { download: "" }, icon("download"), label);
  return { node, update: () => node.setAttribute("href", url()) };
}
