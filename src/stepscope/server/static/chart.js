import { get } from "./api.js";
import { element } from "./dom.js";
import { template } from "./theme.js";

const CONFIG = { displayModeBar: false, responsive: true, showTips: false };

/** A card that holds one of the server's figures. It fetches and draws only while on screen. */
export class Chart {
  #plot = element("div", { className: "plot" });
  #note = element("p", { className: "muted", hidden: true });
  #observer = new IntersectionObserver((entries) => this.#onSight(entries), { rootMargin: "600px" });
  #visible = false;
  #busy = false;
  #wanted = null;
  #drawn = "";

  /**
   * @param {string | null} title
   * @param {string} emptyText What to say if the server has no figure.
   */
  constructor(title, emptyText = "") {
    const caption = title !== null && element("figcaption", {}, title);
    this.node = element("figure", { className: "card" }, caption, this.#note, this.#plot);
    this.emptyText = emptyText;
    this.#observer.observe(this.node);
  }

  /**
   * @param {string} path
   * @param {string[][]} query
   * @param {unknown} revision Changes when the same query would give a new figure.
   * @param {string} subject Zoom is kept for as long as this stays the same.
   */
  show(path, query, revision, subject) {
    const key = JSON.stringify([query, revision, template()]);
    this.#wanted = { path, query, key, subject };
    this.#draw();
  }

  remove() {
    this.#observer.disconnect();
    this.#visible = false;
    Plotly.purge(this.#plot);
    this.node.remove();
  }

  #onSight(entries) {
    this.#visible = entries.at(-1).isIntersecting;
    this.#draw();
  }

  async #draw() {
    const wanted = this.#wanted;
    if (!wanted || !this.#visible || this.#busy || wanted.key === this.#drawn) return;
    this.#busy = true;
    try {
      const figure = await get(wanted.path, wanted.query);
      this.#say(figure ? "" : this.emptyText);
      this.#plot.hidden = !figure;
      if (figure) {
        const layout = { ...figure.layout, template: template(), uirevision: wanted.subject };
        if (layout.height) this.#plot.style.height = `${layout.height}px`;
        await Plotly.react(this.#plot, figure.data, layout, CONFIG);
      }
      this.#drawn = wanted.key;
    } catch (error) {
      this.#say(error.message);
    }
    this.#busy = false;
    if (this.#wanted.key !== wanted.key) this.#draw();
  }

  #say(text) {
    this.#note.textContent = text;
    this.#note.hidden = !text;
  }
}
