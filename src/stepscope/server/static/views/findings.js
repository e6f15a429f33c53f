// What the rules found: each cause with its symptoms under it, and the worst run first.

import { row, search, segments, spacer } from "../controls.js";
import { element, icon, render } from "../dom.js";
import { counted, matches, setting, spaced, whole } from "../format.js";
import { alarms, causes, live, worstFirst } from "../live.js";
import { NONE_SHOWN, swatch, unlessEmpty } from "../notes.js";
import { colourOf, isShown, selection } from "../selection.js";
import * as state from "../state.js";
import { zoomTo } from "../zoom.js";

const HEADLINES = 3;
const MAX_LISTED = 200;
const STEPS_AROUND = 60;

/** @returns {Part} */
export function findingsView() {
  const [list, tally] = [element("div.findings"), element("span.muted")];
  const runs = () => (state.get("scope") === "all" ? live.runs : selection.runs);

  function update() {
    const fits = (/** @type {Finding} */ each) =>
      matches(
        [each.run, each.rule, each.layer, each.tag, each.message].join(" "),
        state.get("about"),
      );
    const all = worstFirst(runs()).flatMap((run) => run.findings ?? []);
    const families = all
      .filter((each) => !each.caused_by && each.rule !== "not_measured")
      .map((cause) => [
        cause,
        ...all.filter((each) => each.caused_by && isSame(rootOf(each), cause)),
      ])
      .filter((family) => family.some(fits));
    const unknown = all.filter((each) => each.rule === "not_measured" && fits(each));
    const pending = runs().filter((run) => !run.findings && !run.problems.length).length;
    const troubled = runs().filter((run) => alarms(run).length).length;
    tally.textContent = pending
      ? `Checking ${counted(pending, "run")}…`
      : `${whole(troubled)} of ${counted(runs().length, "run")} need attention`;
    const colours = runs().map((run) => colourOf(run.name));
    render(list, [families, unknown, !pending, colours, state.linkTo({})], () => [
      !families.length && verdict(pending, unknown.length),
      ...families
        .slice(0, MAX_LISTED)
        .map((family) => element(`article.card.${family[0].severity}`, {}, ...family.map(entry))),
      families.length > MAX_LISTED &&
        element("p.muted", {}, `Filter to see the other ${whole(families.length - MAX_LISTED)}.`),
      unknown.length > 0 && element("h2", {}, "Not measured"),
      unknown.length > 0 && element("ul.card.unknown", {}, ...blindSpots(unknown)),
    ]);
  }

  const scope = segments("scope", [
    ["shown", "Runs shown"],
    ["all", "All runs"],
  ]);
  const toolbar = row("div.toolbar", search("about", "Filter findings"), scope, spacer(), {
    node: tally,
    update() {},
  });
  return row(
    "div.view",
    toolbar,
    row(
      "div.scroll",
      unlessEmpty(() => (runs().length ? null : NONE_SHOWN), { node: list, update }),
    ),
  );
}

/**
 * The worst causes, a line each.
 * @param {() => Finding[]} worst
 * @returns {Part}
 */
export function headlines(worst = () => worstFirst(selection.runs).flatMap(causes)) {
  const node = element("div.card.headlines");
  const update = () => {
    const found = worst();
    const left = found.length - HEADLINES;
    node.hidden = !found.length;
    render(node, [found, found.map((each) => colourOf(each.run)), state.linkTo({})], () => [
      ...found.slice(0, HEADLINES).map((each) =>
        element(
          "a",
          {
            href: placeOf(each).href,
            "data-key": each.run + each.message,
          },
          element(`span.severity.${each.severity}`, {}, each.rule),
          runName(each.run),
          element("span.muted", {}, each.step === null ? "" : `step ${whole(each.step)}`),
          element("span.message", { title: each.message }, each.message),
          icon("arrow"),
        ),
      ),
      left > 0 &&
        element(
          "a.rest",
          { href: state.linkTo({ view: "findings" }) },
          `${whole(left)} more in Findings`,
        ),
    ]);
  };
  return { node, update };
}

/**
 * @param {number} pending
 * @param {number} unknown
 */
function verdict(pending, unknown) {
  const [title, detail] = pending
    ? ["Checking…", "Findings appear as each run is judged."]
    : state.has("about")
      ? ["No finding matches the filter", ""]
      : [
          "Nothing was found",
          unknown
            ? "Some things could not be checked. They are listed below."
            : "Every rule passed.",
        ];
  return element("div.empty", {}, element("h2", {}, title), element("p", {}, detail));
}

/** @param {Finding} finding */
function entry(finding) {
  const {
    severity,
    rule,
    run,
    step,
    rank,
    layer,
    tag,
    message,
    advice,
    caused_by: cause,
  } = finding;
  const place = placeOf(finding);
  const evidence = Object.entries(finding.evidence ?? {}).filter(([, value]) => value !== null);
  return element(
    cause ? "div.finding.symptom" : "div.finding",
    {},
    element(
      "header",
      {},
      element(`span.severity.${severity}`, {}, severity),
      element("h3", {}, rule),
      cause ? element("span.muted", {}, `a symptom of ${cause.rule}`) : runName(run),
      step !== null && element("span.muted", {}, `step ${whole(step)}`),
      rank !== null && element("span.muted", {}, `rank ${rank}`),
      (layer || tag) && element("code", {}, layer || tag),
      element(
        "a.button",
        { href: place.href, "data-key": run + message },
        place.label,
        icon("arrow"),
      ),
    ),
    element("p", {}, message),
    advice && element("p.advice", {}, advice),
    evidence.length > 0 &&
      element(
        "dl",
        {},
        ...evidence.map(([name, value]) =>
          element("div", {}, element("dt", {}, spaced(name)), element("dd", {}, setting(value))),
        ),
      ),
  );
}

/**
 * Each thing that was not measured once, with the runs that lack it.
 * @param {Finding[]} findings
 */
function blindSpots(findings) {
  const messages = [...new Set(findings.map((each) => each.message))].slice(0, MAX_LISTED);
  return messages.map((message) => {
    const alike = findings.filter((each) => each.message === message);
    const runs = [...new Set(alike.map((each) => each.run))];
    const where = runs[1]
      ? element(
          "details",
          {},
          element("summary", {}, counted(runs.length, "run")),
          ...runs.map(runName),
        )
      : runName(runs[0]);
    const advice = alike[0].advice && element("span.muted", {}, ` ${alike[0].advice}`);
    return element("li", {}, element("span", {}, message, advice), where);
  });
}

/** @param {string} name */
const runName = (name) =>
  element(
    "span.run-name",
    { title: name },
    swatch(isShown(name) ? colourOf(name) : "var(--faint)"),
    name,
  );

/**
 * The view that shows where a finding began.
 * @param {Finding} finding
 */
function placeOf({ run, step, layer, tag, rank }) {
  const last = Math.max(step ?? 0, live.byName.get(run)?.last_step ?? 0);
  const isOver = live.byName.get(run)?.status !== "running";
  const end = Math.min((step ?? 0) + STEPS_AROUND, isOver ? last : Infinity);
  const zoom = zoomTo(
    "step",
    step === null ? null : [Math.max(0, step - STEPS_AROUND) - 0.5, end + 0.5],
  );
  if (layer !== null) {
    const href = state.linkTo({ view: "layers", focus: run, layer, rank, layers: null, ...zoom });
    return { href, label: "Show layer" };
  }
  if (tag === null) {
    return {
      href: state.linkTo({ view: "performance", focus: run, rank: null }),
      label: "Show performance",
    };
  }
  const shown = isShown(run) ? {} : { run: [...selection.runs.map((each) => each.name), run] };
  const href = state.linkTo({ view: "scalars", focus: run, tags: tag, x: null, ...shown, ...zoom });
  return { href, label: "Show curve" };
}

/**
 * @param {Finding} finding
 * @returns {Finding}
 */
const rootOf = (finding) => (finding.caused_by ? rootOf(finding.caused_by) : finding);

/**
 * @param {Finding} a
 * @param {Finding} b
 */
const isSame = (a, b) =>
  a.run === b.run && a.step === b.step && a.rank === b.rank && a.message === b.message;
