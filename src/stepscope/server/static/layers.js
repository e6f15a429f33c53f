import { Chart } from "./chart.js";
import { byId, element, render } from "./dom.js";

const chart = new Chart(null, "This run has no gradient norms. Call watch(model, optimizer) to record them.");
byId("heatmap").append(chart.node);

/**
 * The heatmap of one run's layers, and the menu that picks the run.
 * @param {object[]} runs
 * @param {object | undefined} chosen
 */
export function showLayers(runs, chosen) {
  const menu = byId("layers-run");
  const names = runs.map((run) => run.name);
  render(menu, names, () => names.map((name) => element("option", { value: name }, name)));
  byId("layers").hidden = !chosen;
  if (!chosen) return;
  menu.value = chosen.name;
  chart.show("figures/gradients", [["run", chosen.name]], chosen.revision, chosen.name);
}
