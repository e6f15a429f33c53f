// Zoom lives in the URL, under a name. Charts that give the same name move together.

import * as state from "./state.js";

const PREFIX = "zoom:";

/** @param {string} name */
export function zoomOf(name) {
  const [start, end] = state
    .get(PREFIX + name)
    .split("~")
    .map(Number);
  return Number.isFinite(end - start) && start < end ? { start, end } : null;
}

/**
 * The change to the URL that sets a zoom, or with no range clears it.
 * @param {string} name
 * @param {number[] | null} range
 */
export function zoomTo(name, range) {
  if (!range) return { [PREFIX + name]: null };
  const [start, end] = range.toSorted((a, b) => a - b);
  const spare = Math.ceil(Math.log10(Math.max(-start, end) / (end - start)));
  const digits = Math.min(17, 5 + Math.max(0, spare));
  return { [PREFIX + name]: [start, end].map((x) => Number(x.toPrecision(digits))).join("~") };
}

const zoomKeys = () => state.keys().filter((key) => key.startsWith(PREFIX));

export const isZoomed = () => zoomKeys().length > 0;

export const resetZoom = () => state.set(Object.fromEntries(zoomKeys().map((key) => [key, null])));

/** @type {Record<string, number[]>} How far a key moves each end, in widths of the chart. */
export const MOVES = {
  "+": [0.25, -0.25],
  "=": [0.25, -0.25],
  "-": [-0.5, 0.5],
  ArrowLeft: [-0.25, -0.25],
  ArrowRight: [0.25, 0.25],
};
