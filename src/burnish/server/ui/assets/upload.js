// Each uploaded file becomes a dataset of its own.

import { call } from "./api.js";
import { number } from "./format.js";

export const FILE_KINDS = "JSON lines, JSON, CSV, TSV or Parquet.";
const SUFFIX = /\.(jsonl|ndjson|json|csv|tsv|parquet)(\.gz)?$/i;

/** Return the dataset as the list of datasets has it. */
export async function upload(file, { limits }) {
  const suffix = file.name.match(SUFFIX)?.[0];
  const refuse = (reason) => new Error(`${file.name} was not uploaded, since ${reason}`);
  if (!suffix) throw refuse(`its format cannot be read. Save it as ${FILE_KINDS}`);
  if (!file.size) throw refuse("it is empty.");
  if (file.size > limits.max_upload) {
    throw refuse(`it is larger than the limit of ${number(limits.max_upload)} bytes.`);
  }
  const plain = file.name
    .slice(0, -suffix.length)
    .replace(/[^\w.]+/g, "-")
    .slice(0, 60);
  const stem = plain.replace(/^[-_.]+|[-_.]+$/g, "") || "data";
  const dataset = await reserve(stem.replace(/[-.]+/g, "-"));
  const [address, path] = [`api/v1/datasets/${dataset}`, stem + suffix];
  try {
    await call(`${address}/files/${path}`, { method: "PUT", body: file });
  } catch (error) {
    await call(address, { method: "DELETE" }).catch(() => {}); // The first error is the one to show.
    throw error;
  }
  return { dataset, only_file: path };
}

/** Only the server can tell that a name is free, since someone else may take it at any moment. */
async function reserve(stem) {
  const { datasets } = await call("api/v1/registry");
  for (let copy = 1; ; copy++) {
    const name = copy > 1 ? `${stem}-${copy}` : stem;
    if (datasets.includes(`default/${name}`)) continue;
    try {
      await call("v1/hf/api/repos/create", { json: { name, type: "dataset" } });
      return `default/${name}`;
    } catch (error) {
      if (error.status !== 409) throw error;
    }
  }
}
