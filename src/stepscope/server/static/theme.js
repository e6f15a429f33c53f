// Light or dark. It is the viewer's own choice, so it is not in the URL.

import { changed } from "./state.js";

const STORED = "stepscope-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
let chosen = withStorage((storage) => storage.getItem(STORED));

export const theme = () => chosen ?? (system.matches ? "dark" : "light");

export function switchTheme() {
  const next = theme() === "dark" ? "light" : "dark";
  chosen = next;
  withStorage((storage) => storage.setItem(STORED, next));
  apply();
}

/** The page's present colours and font, as a Plotly template. */
export function template() {
  const style = getComputedStyle(root);
  const colour = (/** @type {string} */ name) => style.getPropertyValue(`--${name}`).trim();
  const axis = {
    automargin: true,
    gridcolor: colour("grid"),
    zeroline: false,
    ticks: "",
    ticklabelstandoff: 5,
    title: { standoff: 4, font: { size: 10.5, color: colour("faint") } },
    spikecolor: colour("faint"),
    spikethickness: -1,
    spikedash: "solid",
  };
  return {
    layout: {
      font: { family: style.fontFamily, size: 10.5, color: colour("muted") },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      margin: { l: 44, r: 14, t: 8, b: 34 },
      hoverlabel: {
        bgcolor: colour("raised"),
        bordercolor: colour("line"),
        font: { family: style.fontFamily, size: 11, color: colour("text") },
      },
      annotationdefaults: { bgcolor: colour("card") },
      xaxis: axis,
      yaxis: axis,
    },
  };
}

function apply() {
  root.dataset.theme = theme();
  changed();
}

/**
 * A page in a notebook's frame may be denied storage.
 * @template T
 * @param {(storage: Storage) => T} action
 */
function withStorage(action) {
  try {
    return action(localStorage);
  } catch {
    return null;
  }
}

system.addEventListener("change", apply);
apply();
