// Tables. On a narrow screen, each row of a `list` becomes a block, whose cells name their columns.

import { h, update } from "./dom.js";

export class Table {
  #body = h("tbody", {});

  constructor(columns, kind = "list") {
    const heads = h(
      "thead",
      {},
      h(
        "tr",
        {},
        columns.map((name) => h("th", { scope: "col" }, name)),
      ),
    );
    this.columns = columns;
    this.element = h(
      "div",
      { class: "card scrolls", hidden: true },
      h("table", { class: kind }, heads, this.#body),
    );
  }

  /** Each row is its id and its cells. Those that stay are changed in place, and keep the focus. */
  show(rows) {
    const body = this.#body;
    const known = new Map([...body.rows].map((row) => [row.dataset.id, row]));
    for (const [id, row] of known) if (!rows.some(([other]) => other === id)) row.remove();
    rows.forEach(([id, cells], index) => {
      const row = known.get(id) ?? this.#newRow(id);
      cells.forEach((content, column) => update(row.cells[column], content));
      if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    });
    this.element.hidden = !rows.length;
    return this.element;
  }

  #newRow(id) {
    const cell = (name) => h("td", { "data-column": name.textContent ?? name });
    return h("tr", { "data-id": id }, this.columns.map(cell));
  }
}
