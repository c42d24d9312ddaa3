// The checkpoints that the key has saved through the Tinker API. Without any, it is hidden.

import { call, request } from "./api.js";
import { confirmed } from "./confirm.js";
import { button, h, reporting, section, update } from "./dom.js";
import { count, moment, size } from "./format.js";
import { Table } from "./table.js";

const PAGE_SIZE = 20;

export class Checkpoints {
  #offset = 0;
  #table = new Table(["Checkpoint", "Model", "Size", "Saved", ""]);
  #failure = h("div", { role: "alert" });
  #pager = h("div", { class: "actions pager" });
  element = section("Tinker checkpoints", [this.#failure, this.#table.element, this.#pager]);

  constructor(signal) {
    this.signal = signal;
    this.element.hidden = true;
  }

  async refresh() {
    const wanted = new URLSearchParams({ offset: this.#offset, limit: PAGE_SIZE });
    const { checkpoints, cursor } = await call(`api/v1/checkpoints?${wanted}`, {
      signal: this.signal,
    });
    if (cursor.offset !== this.#offset) return; // The reader has turned the page meanwhile.
    if (!checkpoints.length && this.#offset) return this.#turn(-1);
    const total = cursor.total_count;
    this.element.hidden = !total;
    this.#table.show(checkpoints.map((one) => [one.tinker_path, this.#cells(one)]));
    update(
      this.#pager,
      h("span", {}, count(total, "checkpoint")),
      this.#offset > 0 && this.#button("Newer", () => this.#turn(-1)),
      this.#offset + PAGE_SIZE < total && this.#button("Older", () => this.#turn(1)),
    );
  }

  #turn(pages) {
    this.#offset = Math.max(0, this.#offset + pages * PAGE_SIZE);
    return this.refresh();
  }

  #cells({ tinker_path: path, checkpoint_id: id, expires_at: expiry, ...checkpoint }) {
    const run = path.slice("tinker://".length, -`/${id}`.length);
    const address = `api/v1/training_runs/${encodeURIComponent(run)}/checkpoints/${id}`;
    const download = async () => {
      const { archive } = await call(`${address}/external_weights_urls`);
      // The server does not know of a proxy's prefix, so only the link's end is used.
      h("a", { href: archive.slice(archive.indexOf("api/v1/")), download: true }).click();
    };
    const remove = async () => {
      if (
        await confirmed(
          `Delete ${id}?`,
          "Nothing can resume or sample from it afterwards.",
          "Delete the checkpoint",
        )
      ) {
        await request(address, { method: "DELETE" });
        await this.refresh();
      }
    };
    return [
      [h("b", { class: "name" }, id), h("small", { class: "path" }, path)],
      checkpoint.base_model,
      size(checkpoint.size_bytes),
      h(
        "div",
        {},
        moment(checkpoint.time),
        expiry && h("div", { class: "caution" }, `expires ${moment(expiry)}`),
      ),
      h(
        "div",
        { class: "actions" },
        h(
          "a",
          { class: "button", href: `#/chat?${new URLSearchParams({ model: path })}` },
          "Chat with it",
        ),
        this.#button("Download", download),
        this.#button("Delete", remove, "danger"),
      ),
    ];
  }

  #button(label, action, kind) {
    return button(label, reporting(this.#failure, action), kind);
  }
}
