// Making elements. Strings become text nodes, so nothing a user logged is ever read as HTML.

/**
 * @param {string} selector A tag and its classes, as in `p.muted`.
 * @param {Record<string, unknown>} attributes Those that begin with `on` are listeners.
 * @param {...Child} children
 */
export function element(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value instanceof Function) node.addEventListener(name.slice(2), (event) => value(event));
    else if (value !== null && value !== undefined) node.setAttribute(name, String(value));
  }
  node.append(...present(children));
  return node;
}

/**
 * @param {string} type
 * @param {Record<string, unknown>} attributes
 */
export const input = (type, attributes) =>
  /** @type {HTMLInputElement} */ (element("input", { type, ...attributes }));

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} name One of the symbols in the page. */
export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  use.setAttribute("href", `#icon-${name}`);
  svg.setAttribute("class", "icon");
  svg.setAttribute("aria-hidden", "true");
  svg.append(use);
  return svg;
}

/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/**
 * Fill a node only if what it shows has changed. Focus goes back to the same `data-key`.
 * @param {Element} node
 * @param {unknown} state
 * @param {() => Child[]} build
 */
export function render(node, state, build) {
  const key = JSON.stringify(state);
  if (drawn.get(node) === key) return;
  drawn.set(node, key);
  const active = document.activeElement;
  const focused = node.contains(active) && active?.getAttribute("data-key");
  node.replaceChildren(...present(build()));
  const again = focused && node.querySelector(`[data-key="${CSS.escape(focused)}"]`);
  if (again instanceof HTMLElement) again.focus({ preventScroll: true });
}

/**
 * Give a node these children, leaving alone those that are in place, and so their focus.
 * @param {Element} node
 * @param {Element[]} children
 */
export function arrange(node, children) {
  const wanted = new Set(children);
  for (const child of [...node.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (node.children[index] !== child) node.insertBefore(child, node.children[index] ?? null);
  });
}

/** @param {Child[]} children */
const present = (children) => /** @type {(Node | string)[]} */ (children.filter(Boolean));
