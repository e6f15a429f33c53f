// When a chart may be drawn.

import { element } from "./dom.js";
import { released } from "./pointer.js";

/** @type {Promise<void> | undefined} */
let library;

/** The script is large, so nothing else on the page waits for it. */
export function loadPlotly() {
  library ??= new Promise((resolve, reject) => {
    const onerror = () => {
      library = undefined;
      reject(new Error("The charting library did not load."));
    };
    document.head.append(element("script", { src: "plotly.min.js", onload: resolve, onerror }));
  });
  return library;
}

/** @type {Promise<unknown>} */
let lastTurn = Promise.resolve();

/** Each chart gets a frame of its own, so the first shows at once and clicks are heard between. */
export async function turnToDraw() {
  await loadPlotly();
  const turn = lastTurn;
  lastTurn = turn.then(() => new Promise((next) => requestAnimationFrame(() => setTimeout(next))));
  await turn;
  await released();
}
