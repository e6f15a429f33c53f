// The list of runs, which is also every chart's legend.

import { search } from "./controls.js";
import { element, input, render } from "./dom.js";
import { matches, whole } from "./format.js";
import { causes, experimentOf, live } from "./live.js";
import { badge } from "./notes.js";
import {
  colourOf,
  isShown,
  MAX_SHOWN,
  selection,
  show,
  showOnly,
  toggleFocus,
} from "./selection.js";
import * as state from "./state.js";

const PAGE = 150;

/**
 * A box that shows or hides some runs, in the run's colour if there is only one.
 * @param {Run[]} runs
 * @param {string} label
 */
export function tick(runs, label) {
  const count = runs.filter((run) => isShown(run.name)).length;
  const box = input("checkbox", {
    "aria-label": label,
    "data-key": `tick ${label}`,
    onchange: () => show(runs, !count),
  });
  box.checked = count > 0 && count === runs.length;
  box.indeterminate = count > 0 && count < runs.length;
  if (count && runs[0].name === label) box.style.setProperty("--run", colourOf(label));
  return box;
}

/** @returns {Part} */
export function sidebar() {
  const filter = search("find", "Find runs");
  const [head, list] = [element("div.head"), element("ul")];
  let limit = PAGE;
  const more = () => {
    limit += 4 * PAGE;
    state.changed();
  };

  function update() {
    filter.update();
    const found = live.runs.filter((run) => matches(run.name, state.get("find")));
    // Runs that are shown are always listed, since this is their legend.
    const listed = found.filter((run, index) => index < limit || isShown(run.name));
    const shown = selection.runs.map((run) => [run.name, colourOf(run.name)]);
    const count = `${whole(shown.length)} of ${whole(live.runs.length)} shown`;
    render(head, [shown, found.map((run) => run.name), count], () => [
      element("label", {}, tick(found, "All runs"), count),
      shown.length === MAX_SHOWN && element("small", {}, "the limit"),
    ]);
    const rows = listed.map((run) => [run.name, run.status, causes(run)]);
    render(list, [shown, rows, found.length, state.get("focus")], () => [
      ...items(listed, found),
      !found.length &&
        live.runs.length > 0 &&
        element("li.muted", {}, "No run has that in its name."),
      found.length > listed.length &&
        element(
          "li",
          {},
          element(
            "button.more",
            { onclick: more },
            `Show more (${whole(found.length - listed.length)} left)`,
          ),
        ),
    ]);
  }
  return { node: element("div.picker", {}, filter.node, head, list), update };
}

/**
 * @param {Run[]} listed
 * @param {Run[]} found
 */
function items(listed, found) {
  const experiments = [...new Set(["", ...listed.map(experimentOf)])];
  return experiments.flatMap((name) => {
    const within = (/** @type {Run} */ run) => experimentOf(run) === name;
    const heading =
      name &&
      element(
        "li.experiment",
        {},
        element("label", {}, tick(found.filter(within), `${name}/`), element("span", {}, name)),
      );
    return [heading, ...listed.filter(within).map(item)];
  });
}

/** @param {Run} run */
function item(run) {
  const { name, status } = run;
  const folder = experimentOf(run);
  const single = {
    title: name,
    "data-key": name,
    "aria-pressed": state.get("focus") === name,
    onclick: () => {
      if (!isShown(name)) show([run], true);
      toggleFocus(name);
    },
  };
  return element(
    folder ? "li.run.nested" : "li.run",
    {},
    tick([run], name),
    element(
      "button.name",
      single,
      element("bdi", {}, folder ? name.slice(folder.length + 1) : name),
    ),
    element("button.only", { tabindex: -1, onclick: () => showOnly([run]) }, "only"),
    ["running", "failed", "lost"].includes(status) &&
      element(`span.dot.${status}`, { title: status, role: "img", "aria-label": status }),
    badge([run]),
  );
}
