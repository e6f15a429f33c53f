import { Chart } from "./chart.js";
import { byId, element, render } from "./dom.js";

const charts = new Map();
const isLoss = (tag) => Number(/loss/i.test(tag));

/**
 * A chart for each tag of the shown runs, losses first.
 * @param {object[]} runs
 */
export function showScalars(runs) {
  const tags = [...new Set(runs.flatMap((run) => run.tags))];
  tags.sort((a, b) => isLoss(b) - isLoss(a) || a.localeCompare(b, "en", { numeric: true }));
  for (const [tag, chart] of charts) {
    if (tags.includes(tag)) continue;
    chart.remove();
    charts.delete(tag);
  }
  for (const tag of tags) {
    if (!charts.has(tag)) charts.set(tag, new Chart(tag));
    const owners = runs.filter((run) => run.tags.includes(tag));
    const query = [["tag", tag], ...owners.map((run) => ["run", run.name])];
    charts.get(tag).show("figures/scalars", query, owners.map((run) => run.revision), tag);
  }
  render(byId("scalars"), tags, () =>
    tags.length
      ? tags.map((tag) => charts.get(tag).node)
      : [element("p", { className: "muted" }, "The runs shown have logged no scalars.")],
  );
}
