// What a job's model wrote: the episodes that RL trained on, and the finished model's replies.

import { call } from "./api.js";
import { fill, h, section } from "./dom.js";
import { Episodes, card } from "./episodes.js";

export class Samples {
  #replies = h("div", {});
  #showcase = section("Replies of the finished model", this.#replies);
  #viewer = new Episodes((query) => this.#find(query));
  #episodes = section("Episodes", this.#viewer.element);
  element = h("div", {}, this.#showcase, this.#episodes);

  constructor(id, signal) {
    [this.path, this.signal] = [`page/jobs/${encodeURIComponent(id)}/episodes`, signal];
    this.#showcase.hidden = this.#episodes.hidden = true;
  }

  async refresh() {
    this.#episodes.hidden = !(await this.#viewer.refresh());
  }

  async #find(query) {
    const found = await call(`${this.path}?${new URLSearchParams(query)}`, { signal: this.signal });
    if (found.showcase.length !== this.#replies.children.length) {
      fill(this.#replies, found.showcase.map((reply) => card("", [reply])));
      this.#showcase.hidden = !found.showcase.length;
    }
    return found;
  }
}
