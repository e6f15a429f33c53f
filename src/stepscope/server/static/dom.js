/**
 * Make an element. Strings become text nodes, so nothing a user logged is ever read as HTML.
 * @param {string} tag
 * @param {object} properties
 * @param {...(Node | string | null | false)} children
 */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null && child !== false));
  return node;
}

/** @param {string} id */
export const byId = (id) => document.getElementById(id);

const drawn = new WeakMap();

/**
 * Fill a node only if what it shows has changed, so that polling keeps focus and selected text.
 * @param {HTMLElement} node
 * @param {unknown} state
 * @param {() => Node[]} build
 */
export function render(node, state, build) {
  const key = JSON.stringify(state);
  if (drawn.get(node) === key) return;
  drawn.set(node, key);
  node.replaceChildren(...build());
}
