// The rows and headings of the table of runs.

import { element } from "../dom.js";
import { ago, digitsFor, number, setting, whole } from "../format.js";
import { causes } from "../live.js";
import { toggleFocus } from "../selection.js";
import { tick } from "../sidebar.js";
import * as state from "../state.js";

/** @typedef {import("./columns.js").Column} Column */

/**
 * @param {Column[]} columns
 * @param {Run[]} listed
 * @param {Run[]} found All that fit the search, of which those listed are the first.
 */
export function table(columns, listed, found) {
  const starts = columns.map(
    (column, index) => index > 0 && column.group !== columns[index - 1].group,
  );
  const numbers = columns.map((column) =>
    listed.map(column.value).filter((value) => typeof value === "number"),
  );
  const digits = numbers.map(digitsFor);
  const classes = columns.map(
    (column, index) =>
      (starts[index] ? ".first" : "") + (isNumeric(column, numbers[index]) ? ".number" : ""),
  );
  const groups = columns.flatMap(({ group }, index) => {
    const end = starts.indexOf(true, index + 1);
    const colspan = (end < 0 ? columns.length : end) - index;
    if (index === 0) return [element("th"), element("th", { colspan: colspan - 1 })];
    return starts[index] ? [element("th.first", { colspan, title: group }, group)] : [];
  });
  const headings = columns.map((column, index) =>
    element(
      `th${classes[index]}`,
      { "aria-sort": direction(column) },
      element("div", {}, !index && tick(found, "All runs"), sorter(column)),
    ),
  );
  const rows = listed.map((run) =>
    element(
      state.get("focus") === run.name ? "tr.focused" : "tr",
      {},
      ...columns.map((column, index) =>
        element(`td${classes[index]}`, {}, cell(run, column, digits[index])),
      ),
    ),
  );
  return [
    element("thead", {}, element("tr.groups", {}, ...groups), element("tr", {}, ...headings)),
    element("tbody", {}, ...rows),
  ];
}

/**
 * @param {Column} column
 * @param {unknown[]} numbers
 */
const isNumeric = ({ id, group }, numbers) =>
  id === "step" || (id.startsWith("config:") ? numbers.length > 0 : Boolean(group));

/** @param {Column} column */
function direction({ id }) {
  if (state.get("sort", "name") !== id) return null;
  return state.has("descending") ? "descending" : "ascending";
}

/** @param {Column} column */
function sorter(column) {
  const isLargestFirst = /^(max:|findings$|modified$)/.test(column.id);
  const descending = direction(column) ? !state.has("descending") : isLargestFirst;
  const onclick = () => state.set({ sort: column.id, descending });
  const label =
    `Sort by ${column.title} ${column.id.startsWith("config:") ? "" : column.group}`.trim();
  return element("button", { onclick, "aria-label": label, "data-key": column.id }, column.title);
}

/**
 * @param {Run} run
 * @param {Column} column
 * @param {number} digits
 */
function cell(run, column, digits) {
  const value = column.value(run);
  if (column.id === "name") {
    const single = { title: run.name, "data-key": run.name, onclick: () => toggleFocus(run.name) };
    return element(
      "div",
      {},
      tick([run], run.name),
      element("button.name", single, element("bdi", {}, run.name)),
    );
  }
  if (column.id === "status") {
    return run.status === "unknown"
      ? none("Another tool's run has no status")
      : element(`span.status.${run.status}`, { title: run.error }, run.status);
  }
  if (column.id === "findings") return findings(run);
  if (column.id === "modified") return element("span.muted", {}, ago(run.modified));
  if (value === undefined || value === null) return run.metrics ? none() : element("span.pending");
  if (column.id === "step") return whole(Number(value));
  const title = typeof value === "string" ? value : JSON.stringify(value);
  if (column.id.startsWith("config:")) return element("span.setting", { title }, setting(value));
  if (typeof value === "number") return element("span", { title }, number(value, digits));
  return element("span.critical", {}, value === "nan" ? "NaN" : title);
}

/** @param {Run} run */
function findings(run) {
  if (run.problems.length && !causes(run).length)
    return element("span.severity.warning", { title: run.problems.join("\n") }, "unreadable");
  if (!run.findings) return element("span.pending", { title: "Checking…" });
  const found = causes(run);
  const worst = found.find((each) => each.severity === "critical") ?? found[0];
  if (!worst) return none("Nothing was found");
  const href = state.linkTo({ view: "findings", scope: "all", about: run.name });
  return element(
    "a",
    { href, title: worst.message },
    element(`span.severity.${worst.severity}`, {}, worst.rule),
    found.length > 1 && element("small", {}, ` +${found.length - 1}`),
  );
}

/** @param {string} [title] */
const none = (title) => element("span.none", { title }, "–");
