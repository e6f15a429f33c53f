// Histograms, images, audio, text and PR curves: a card for each tag of each shown run.

import { row, search, segments } from "../controls.js";
import { matches, naturally } from "../format.js";
import { NONE_SHOWN, unlessEmpty, waiting } from "../notes.js";
import { byPrefix, Sections } from "../sections.js";
import { selection, tagsOfShown } from "../selection.js";
import * as state from "../state.js";
import { mediaCard } from "./media-card.js";

/** @type {Option[]} */
const KINDS = [
  ["all", "All"],
  ["image", "Images"],
  ["histogram", "Histograms"],
  ["audio", "Audio"],
  ["text", "Text"],
  ["pr_curve", "PR curves"],
];

/** @returns {Part} */
export function mediaView() {
  const sections = new Sections((key) => mediaCard(JSON.parse(key)));
  const logged = () =>
    (tagsOfShown().found ?? []).flatMap(({ name, media }) =>
      Object.entries(media).map(([tag, kind]) => ({ run: name, tag, kind })),
    );
  const filtered = () =>
    logged().filter(
      ({ tag, kind }) =>
        matches(tag, state.get("media")) && ["all", kind].includes(state.get("kind", "all")),
    );

  /** @returns {import("../notes.js").Reason | null} */
  function reason() {
    const { found, error } = tagsOfShown();
    if (!selection.runs.length) return NONE_SHOWN;
    if (!found) return waiting(error);
    if (!logged().length)
      return [
        "The runs shown have no media",
        "Histograms, images, audio, text and PR curves appear here.",
      ];
    return filtered().length ? null : ["Nothing matches the filter"];
  }

  function update() {
    const keys = filtered()
      // A watched model brings hundreds of histograms, which would bury the rest.
      .sort(
        (a, b) =>
          Number(a.kind === "histogram") - Number(b.kind === "histogram") ||
          naturally(a.tag, b.tag),
      )
      .map((each) => JSON.stringify(each));
    sections.show(byPrefix(keys, (key) => JSON.parse(key).tag));
  }

  const toolbar = row("div.toolbar", search("media", "Filter tags"), segments("kind", KINDS));
  return row(
    "div.view",
    toolbar,
    row("div.scroll", unlessEmpty(reason, { node: sections.node, update })),
  );
}
