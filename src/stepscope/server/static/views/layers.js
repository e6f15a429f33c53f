// One run's layers over its steps, and a closer look at one of them.

import { address, Resource } from "../api.js";
import { choice, row, runMenu, search, spacer, when, zoomReset } from "../controls.js";
import { element, render } from "../dom.js";
import { spaced } from "../format.js";
import { revisionOf } from "../live.js";
import { NONE_SHOWN, unlessEmpty, waiting } from "../notes.js";
import { Plot } from "../plot.js";
import { focusedRun } from "../selection.js";
import * as state from "../state.js";
import { isWithin, layerDetail } from "./layer-detail.js";

/** @returns {Part} */
export function layersView() {
  /** @type {Resource<LayerIndex>} */
  const resource = new Resource();
  /** @type {LayerIndex | undefined} */
  let index;
  /** @type {string[]} The layer of each row of the heatmap. */
  let rows = [];
  let revealed = "";

  const statistic = choice("statistic", "Statistic", () =>
    (index?.statistics ?? []).map(({ role, name }) => [
      `${role}/${name}`,
      spaced(`${role} ${name}`),
    ]),
  );
  const rank = choice("rank", "Rank", () =>
    (focusedRun()?.ranks ?? []).map((each) => [`${each}`, `${each}`]),
  );
  const subject = () => ({ run: focusedRun()?.name, rank: rank.value() || null });
  const heatmap = new Plot({
    empty: "No layer has this statistic here.",
    onClick: (point, figure) =>
      state.set({ layer: figure.layout.meta.layers[point.pointIndex[0]] }),
    decorate: (figure) => {
      rows = figure.layout.meta.layers;
      outline(figure, rows);
      if (revealed !== state.get("layer")) reveal(heatmap.node, rows);
      revealed = state.get("layer");
    },
  });
  heatmap.node.setAttribute("aria-label", "Heatmap. Up and down choose a layer.");
  heatmap.node.addEventListener("keydown", (event) => {
    const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const layers = [...new Set(rows)];
    const now = state.has("layer")
      ? layers.findIndex((each) => isWithin(each, state.get("layer")))
      : -1;
    state.set({ layer: layers[Math.max(0, Math.min(layers.length - 1, now + move))] });
  });
  const title = element("h3");
  const key = element(
    "small",
    {},
    element("span.swatch.alarm"),
    "NaN or infinite",
    element("span.swatch.blank"),
    "no value",
  );

  function showHeatmap() {
    const [role, name] = statistic.value().split("/");
    const hint =
      !state.has("layer") && element("small", {}, "Click a row for its curves and histograms");
    render(title, [role, name, !hint], () => [spaced(`${role} ${name}`), hint]);
    const query = { ...subject(), role, statistic: name, containing: state.get("layers") || null };
    heatmap.show(
      { path: "figures/layers", query, revision: revisionOf([focusedRun()]), x: "step" },
      state.all("layer"),
    );
  }

  /** @returns {import("../notes.js").Reason | null} */
  function reason() {
    if (!focusedRun()) return NONE_SHOWN;
    if (!index) return waiting(resource.error);
    if (index.statistics.length) return null;
    return [
      `${focusedRun().name} has no statistics of layers`,
      "Call recorder.watch(model, optimizer) to record them.",
    ];
  }

  const card = element(
    "figure.card.heatmap",
    {},
    element("figcaption", {}, title, key),
    heatmap.node,
  );
  const detail = layerDetail(() => ({ subject: subject(), index, statistic: statistic.value() }));
  const view = row(
    "div.view",
    row(
      "div.toolbar",
      search("layers", "Filter layers"),
      when(focusedRun, runMenu()),
      when(() => index?.statistics.length, statistic),
      when(() => focusedRun()?.ranks.length > 1, rank),
      spacer(),
      zoomReset(),
    ),
    row(
      "div.panes",
      unlessEmpty(
        reason,
        row(
          "div.split",
          row("div.scroll", { node: card, update: showHeatmap }),
          when(() => state.has("layer"), detail),
        ),
      ),
    ),
  );
  const update = () => {
    index = focusedRun() && resource.exactly(address("layers", subject()), focusedRun().revision);
    view.update();
  };
  return { node: view.node, update };
}

/**
 * Draw a box around the rows of the chosen layer.
 * @param {Figure} figure
 * @param {string[]} rows
 */
function outline({ layout }, rows) {
  const isChosen = chosenAmong(rows);
  if (!rows.some(isChosen)) return;
  const [y0, y1] = [rows.findIndex(isChosen) - 0.5, rows.findLastIndex(isChosen) + 0.5];
  const line = { color: layout.template.layout.hoverlabel.font.color, width: 1.5 };
  layout.shapes.push({ type: "rect", xref: "paper", x0: 0, x1: 1, y0, y1, line });
}

/**
 * Scroll a tall heatmap to the chosen layer, if that is out of sight.
 * @param {HTMLElement} plot
 * @param {string[]} rows
 */
function reveal(plot, rows) {
  const [pane, isChosen] = [plot.closest(".scroll"), chosenAmong(rows)];
  if (!pane || !rows.some(isChosen)) return;
  const [inner, outer] = [plot, pane].map((each) => each.getBoundingClientRect());
  const y = inner.top - outer.top + (inner.height * rows.findIndex(isChosen)) / rows.length;
  if (y < 0 || y > outer.height - 20) pane.scrollBy(0, y - outer.height / 2);
}

/**
 * A layer with no row, as an activation has no weights, is shown by the nearest one around it.
 * @param {string[]} rows
 * @returns {(row: string) => boolean}
 */
function chosenAmong(rows) {
  let layer = state.get("layer");
  while (layer.includes(".") && !rows.some((row) => isWithin(row, layer))) {
    layer = layer.slice(0, layer.lastIndexOf("."));
  }
  return (row) => state.has("layer") && isWithin(row, layer);
}
