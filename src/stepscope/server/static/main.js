import { get } from "./api.js";
import { byId } from "./dom.js";
import { showFindings, worstFirst } from "./findings.js";
import { showLayers } from "./layers.js";
import { showRuns } from "./runs.js";
import { showScalars } from "./scalars.js";

const POLL_MS = 1000;
const SHOWN_AT_FIRST = 10;

const state = { runs: [], shown: new Map(), layersRun: null };

function draw() {
  const shown = state.runs.filter((run) => state.shown.get(run.name));
  showRuns(state.runs, (name) => state.shown.get(name), toggle);
  showFindings(shown, jumpToLayers);
  showScalars(shown);
  showLayers(shown, shown.find((run) => run.name === state.layersRun) ?? worstFirst(shown)[0]);
}

function toggle(name, shown) {
  state.shown.set(name, shown);
  draw();
}

function chooseLayers(name) {
  state.layersRun = name;
  draw();
}

function jumpToLayers(name) {
  chooseLayers(name);
  byId("layers").scrollIntoView({ behavior: "smooth" });
}

function say(text) {
  if (byId("notice").textContent !== text) byId("notice").textContent = text;
  byId("notice").hidden = !text;
}

async function refresh() {
  const { logdir, runs, problems } = await get("runs");
  for (const run of runs.filter(({ name }) => !state.shown.has(name))) {
    state.shown.set(run.name, state.shown.size < SHOWN_AT_FIRST || run.status === "running");
  }
  state.runs = runs;
  byId("logdir").textContent = logdir;
  byId("content").hidden = !runs.length;
  say(problems.join("\n") || (runs.length ? "" : `There are no runs in ${logdir} yet. They will appear as they start.`));
  draw();
}

async function poll() {
  if (!document.hidden) await refresh().catch((error) => say(error.message));
  setTimeout(poll, POLL_MS);
}

byId("layers-run").addEventListener("change", (event) => chooseLayers(event.target.value));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
poll();
