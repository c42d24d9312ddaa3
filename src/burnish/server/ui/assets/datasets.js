// The uploaded datasets that the key can read.

import { call, poll } from "./api.js";
import { sourceOf } from "./catalog.js";
import { confirmed } from "./confirm.js";
import { button, empty, fill, h, reporting } from "./dom.js";
import { size } from "./format.js";
import { Table } from "./table.js";

export async function showDatasets(view, { signal }) {
  const [table, failure] = [
    new Table(["Dataset", "Size", "Readers", ""]),
    h("div", { role: "alert" }),
  ];
  const none = empty(
    "Nothing has been uploaded. Upload a file in a ",
    h("a", { href: "#/new" }, "new job"),
    ".",
  );
  none.hidden = true;
  fill(view, h("div", { class: "heading" }, h("h1", {}, "Datasets")), failure, table.element, none);

  async function refresh() {
    const { datasets } = await call("api/v1/datasets", { signal });
    table.show(datasets.map((upload) => [upload.dataset, cells(upload)]));
    none.hidden = datasets.length > 0;
  }

  function cells(upload) {
    const isOwn = upload.dataset !== upload.shared_as;
    const readers = upload.readers.map((name) => (name === "*" ? "every key" : name));
    const href = `#/new?${new URLSearchParams({ data: sourceOf(upload) })}`;
    return [
      h("b", {}, upload.dataset),
      size(upload.size),
      isOwn ? ["you", ...readers].join(", ") : `shared by ${upload.owner}`,
      h(
        "div",
        { class: "actions" },
        h("a", { class: "button", href }, "Preview and train"),
        isOwn &&
          button(
            "Delete",
            reporting(failure, () => remove(upload.dataset)),
            "danger",
          ),
      ),
    ];
  }

  async function remove(name) {
    if (
      await confirmed(
        `Delete ${name}?`,
        "Jobs that use it keep their own copy.",
        "Delete the dataset",
      )
    ) {
      await call(`api/v1/datasets/${name}`, { method: "DELETE" });
      await refresh();
    }
  }

  await poll(signal, refresh);
}
