// Cards in a grid, grouped by the prefix of their tags. Small groups share a row.

import { arrange, element, icon, render } from "./dom.js";
import { whole } from "./format.js";
import * as state from "./state.js";

/** The id of the group that has a row to itself. */
export const PINNED = "pinned";

const CARD_PIXELS = 330;
const PAGE = 24;

/**
 * Each key under the part of its tag before the first slash.
 * @param {string[]} keys
 * @param {(key: string) => string} tagOf
 */
export function byPrefix(keys, tagOf = (key) => key) {
  /** @type {Map<string, string[]>} */
  const groups = new Map();
  for (const key of keys) {
    const prefix = tagOf(key).slice(0, Math.max(0, tagOf(key).indexOf("/", 1)));
    if (!groups.has(prefix)) groups.set(prefix, []);
    groups.get(prefix)?.push(key);
  }
  return [...groups].map(([prefix, keys]) => ({
    id: `/${prefix}`,
    title: prefix || "Ungrouped",
    keys,
  }));
}

export class Sections {
  node = element("div.sections");
  /** @type {Map<string, Section>} */
  #sections = new Map();

  /** @param {(key: string) => Card} makeCard */
  constructor(makeCard) {
    this.makeCard = makeCard;
    new ResizeObserver(() => requestAnimationFrame(state.changed)).observe(this.node);
  }

  /** @param {{id: string, title: string, keys: string[]}[]} groups */
  show(groups) {
    const before = this.#sections;
    const count = groups.reduce((sum, group) => sum + group.keys.length, 0);
    const fitting = Math.max(1, Math.floor(this.node.clientWidth / CARD_PIXELS));
    const columns = Math.min(fitting, count <= 4 ? 2 : count);
    this.node.style.setProperty("--columns", String(columns));
    this.#sections = new Map(
      groups.map(({ id }) => [id, before.get(id) ?? new Section(id, this.makeCard)]),
    );
    for (const [id, section] of before) if (!this.#sections.has(id)) section.show("", [], columns);
    arrange(
      this.node,
      [...this.#sections.values()].map((section) => section.node),
    );
    this.node.classList.toggle(
      "plain",
      groups.length === 1 && groups[0].id === "/" && !state.has("closed"),
    );
    for (const { id, title, keys } of groups) this.#sections.get(id)?.show(title, keys, columns);
  }
}

class Section {
  #heading = element("button.heading");
  #grid = element("div.cards");
  #more = element("button.more");
  node = element("section", {}, element("h2", {}, this.#heading), this.#grid, this.#more);
  /** @type {Map<string, Card>} */
  #cards = new Map();
  #limit = PAGE;

  /**
   * @param {string} id
   * @param {(key: string) => Card} makeCard
   */
  constructor(id, makeCard) {
    this.id = id;
    this.makeCard = makeCard;
    this.#heading.addEventListener("click", () => state.toggle("closed", id));
    this.#more.addEventListener("click", () => {
      this.#limit += 4 * PAGE;
      state.changed();
    });
  }

  /**
   * @param {string} title
   * @param {string[]} keys
   * @param {number} columns
   */
  show(title, keys, columns) {
    const isOpen = !state.all("closed").includes(this.id);
    const shown = isOpen ? keys.slice(0, this.#limit) : [];
    const before = this.#cards;
    this.#cards = new Map(shown.map((key) => [key, before.get(key) ?? this.makeCard(key)]));
    for (const [key, card] of before) if (!this.#cards.has(key)) card.dispose();
    const cards = [...this.#cards.values()];
    const across = cards.some((card) => card.isWide?.()) ? columns : Math.min(columns, keys.length);
    this.node.style.setProperty("--across", String(across));
    this.node.style.setProperty("--span", String(this.id === PINNED ? columns : across));
    this.#heading.setAttribute("aria-expanded", String(isOpen));
    render(this.#heading, [title, keys.length], () => [
      icon("chevron"),
      element("span", {}, title),
      element("small", {}, whole(keys.length)),
    ]);
    this.#more.hidden = !isOpen || shown.length === keys.length;
    this.#more.textContent = `Show more (${whole(keys.length - shown.length)} left)`;
    arrange(
      this.#grid,
      cards.map((card) => card.node),
    );
    for (const card of cards) card.update();
  }
}
