// Redrawing under a pressed button would lose the click, or upset the drag.

/** @type {(() => void)[] | null} Those who are waiting, while the button is down. */
let waiting = null;

/** Resolves when no button is down, and the click that it made has been handled. */
export const released = () =>
  new Promise((resolve) => (waiting ? waiting.push(() => resolve(null)) : resolve(null)));

function release() {
  for (const resume of waiting ?? []) setTimeout(resume);
  waiting = null;
}

addEventListener(
  "pointerdown",
  ({ target }) => {
    // A slider wants its charts to follow, and an open menu never reports the release.
    if (target instanceof Element && !target.matches("[type=range], select, audio")) waiting ??= [];
  },
  true,
);
addEventListener("pointermove", (event) => event.buttons || release(), true);
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, release, true);
