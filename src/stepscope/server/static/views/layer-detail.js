// The curves of the chosen layer, and its histograms over time.

import { arrange, element, icon, render } from "../dom.js";
import { spaced, whole } from "../format.js";
import { alarms, revisionOf } from "../live.js";
import { swatch } from "../notes.js";
import { Plot } from "../plot.js";
import { colourOf, focusedRun } from "../selection.js";
import * as state from "../state.js";

const USUAL = ["gradient/norm", "weight/norm", "weight/update_ratio", "output/std"];
const ROLES = ["output", "weight", "gradient"];
const MAX_HISTOGRAMS = 24;
const MAX_NAMED = 8;

/**
 * @param {string} layer
 * @param {string} ancestor
 */
export const isWithin = (layer, ancestor) => layer === ancestor || layer.startsWith(`${ancestor}.`);

/**
 * @param {() => {subject: Query, index?: LayerIndex, statistic: string}} context
 * @returns {Part}
 */
export function layerDetail(context) {
  const [head, list] = [element("header"), element("div.stack")];
  /** @type {Map<string, ReturnType<typeof smallChart>>} */
  let charts = new Map();

  function update() {
    const { subject, index, statistic } = context();
    const [run, layer] = [focusedRun(), state.get("layer")];
    const known = new Set(index?.statistics.map(({ role, name }) => `${role}/${name}`));
    const curves = [...new Set([statistic, ...USUAL])]
      .filter((each) => known.has(each))
      .map((each) => {
        const [role, name] = each.split("/");
        return {
          title: spaced(`${role} ${name}`),
          path: "figures/layer",
          query: { layer, role, statistic: name },
        };
      });
    const histograms = (index?.histograms ?? [])
      .filter((each) => isWithin(each.layer, layer))
      .sort((a, b) => ROLES.indexOf(a.role) - ROLES.indexOf(b.role))
      .slice(0, MAX_HISTOGRAMS)
      .map(({ role, tag }) => ({
        title: `${spaced(role)} histogram${tag === layer ? "" : ` · ${tag.replace(`${layer}.`, "")}`}`,
        path: "figures/layer-histograms",
        query: { role, tag, colour: colourOf(run.name) },
      }));
    const wanted = [
      curves[0],
      ...histograms.slice(0, 1),
      ...curves.slice(1),
      ...histograms.slice(1),
    ];
    const before = charts;
    charts = new Map(wanted.map(({ title }) => [title, before.get(title) ?? smallChart(title)]));
    for (const [title, chart] of before) if (!charts.has(title)) chart.plot.dispose();
    arrange(
      list,
      [...charts.values()].map((chart) => chart.node),
    );
    for (const { title, path, query } of wanted) {
      charts.get(title)?.plot.show({
        path,
        query: { ...subject, ...query },
        revision: revisionOf([run]),
        x: "step",
      });
    }

    const found = alarms(run).filter((each) => each.layer !== null && isWithin(layer, each.layer));
    const close = {
      "aria-label": "Close",
      title: "Close",
      onclick: () => state.set({ layer: null }),
    };
    render(head, [layer, found], () => [
      element(
        "h2",
        {},
        element("span", {}, "Layer ", element("code", {}, layer || "(model)")),
        element("button.quiet", close, icon("close")),
      ),
      ...found.map(({ severity, rule, step, message }) =>
        element(
          "p",
          {},
          element(`span.severity.${severity}`, {}, rule),
          step !== null && ` step ${whole(step)}. `,
          message,
        ),
      ),
    ]);
  }

  return { node: element("div.scroll.detail", {}, head, list), update };
}

/** @param {string} title */
function smallChart(title) {
  const legend = element("p.legend");
  const plot = new Plot({
    empty: "Not measured for this layer here.",
    decorate: ({ data, layout }) => {
      const lines = data.filter(
        (trace) => trace.line?.color && trace.meta.run !== state.get("layer"),
      );
      const rest = Math.max(0, lines.length - MAX_NAMED) + (layout.meta?.left_out ?? 0);
      layout.xaxis.title = undefined;
      layout.xaxis.range ??= [
        0,
        Math.max(1, focusedRun()?.last_step ?? 0, ...data.map((each) => each.x.at(-1) ?? 0)),
      ];
      layout.margin = { b: 22 };
      render(legend, [lines.map((line) => line.name), rest], () => [
        ...lines
          .slice(0, MAX_NAMED)
          .map((line) => element("span", {}, swatch(line.line.color), line.meta.run)),
        rest > 0 && element("span", {}, `and ${whole(rest)} more`),
      ]);
    },
  });
  plot.node.setAttribute("aria-label", `Chart of ${title}`);
  const caption = element("figcaption", {}, element("h3", {}, title));
  return { plot, node: element("figure.card", {}, caption, legend, plot.node) };
}
