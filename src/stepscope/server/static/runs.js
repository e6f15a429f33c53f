import { byId, element, render } from "./dom.js";

const rows = new Map();

/**
 * The list of runs, each with a box that shows or hides it.
 * @param {object[]} runs
 * @param {(name: string) => boolean} isShown
 * @param {(name: string, shown: boolean) => void} onToggle
 */
export function showRuns(runs, isShown, onToggle) {
  const names = runs.map((run) => run.name);
  render(byId("runs"), names, () => {
    rows.clear();
    return runs.map((run) => {
      const box = element("input", { type: "checkbox", onchange: () => onToggle(run.name, box.checked) });
      const details = element("small");
      const label = element("label", {}, box, element("span", {}, run.name), details);
      rows.set(run.name, { box, details, label });
      return element("li", {}, label);
    });
  });
  for (const run of runs) {
    const { box, details, label } = rows.get(run.name);
    box.checked = isShown(run.name);
    box.style.accentColor = run.colour;
    label.title = Object.entries(run.config).map(([key, value]) => `${key}: ${JSON.stringify(value)}`).join("\n");
    details.replaceChildren(...describe(run));
  }
}

function describe(run) {
  const parts = [];
  if (run.status !== "unknown") parts.push(element("span", { className: run.status }, run.status));
  if (run.last_step !== null) parts.push(`step ${run.last_step.toLocaleString("en")}`);
  for (const severity of ["critical", "warning"]) {
    const count = run.findings.filter((each) => each.severity === severity && !each.caused_by).length;
    const plural = severity === "warning" && count > 1 ? "s" : "";
    if (count) parts.push(element("span", { className: severity }, `${count} ${severity}${plural}`));
  }
  const line = parts.flatMap((part, index) => (index ? [" · ", part] : [part]));
  return run.error ? [...line, element("div", { className: "failed" }, run.error)] : line;
}
