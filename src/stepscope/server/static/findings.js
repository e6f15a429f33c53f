import { byId, element, render } from "./dom.js";

const RANK = { critical: 0, warning: 1, info: 2 };

/**
 * The shown runs' findings, with the worst run first.
 * @param {object[]} runs
 * @param {(run: string) => void} onShowLayers
 */
export function showFindings(runs, onShowLayers) {
  const found = worstFirst(runs).flatMap((run) => run.findings.map((each) => [each, run.colour]));
  const quiet = runs.length ? "Nothing is wrong in the runs shown." : "No run is shown.";
  render(byId("findings"), [found, quiet], () =>
    found.length
      ? found.map(([finding, colour]) => item(finding, colour, onShowLayers))
      : [element("li", { className: "info" }, quiet)],
  );
}

/** @param {object[]} runs */
export function worstFirst(runs) {
  const worst = (run) => Math.min(3, ...run.findings.map((each) => RANK[each.severity]));
  return runs.toSorted((a, b) => worst(a) - worst(b));
}

function item(finding, colour, onShowLayers) {
  const run = element("span", { className: "swatch" }, finding.run);
  run.style.setProperty("--run", colour);
  const place = finding.layer || finding.tag;
  const headline = element(
    "p",
    { className: "headline" },
    element("strong", { className: finding.severity }, finding.severity),
    element("strong", {}, finding.rule),
    run,
    finding.step !== null && element("span", {}, `step ${finding.step}`),
    place ? element("code", {}, place) : null,
    finding.layer !== null && element("button", { onclick: () => onShowLayers(finding.run) }, "Show layers"),
  );
  const advice = finding.advice ? element("span", { className: "advice" }, ` ${finding.advice}`) : null;
  const text = element("p", {}, finding.message, advice);
  return element("li", { className: finding.caused_by ? "symptom" : "" }, headline, text);
}
