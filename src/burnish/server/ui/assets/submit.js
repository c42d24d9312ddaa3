// Submit a job. The form, the text and the uploads all change one recipe, which is what is sent.

import { call, outlasting } from "./api.js";
import { dataChoices, finishedJobs, jobChoices, sourceOf } from "./catalog.js";
import { button, field, fill, h, notice, reporting } from "./dom.js";
import { Draft } from "./draft.js";
import { newRecipe } from "./form.js";
import { Preview } from "./preview.js";
import { settingOf, textOf, withSetting } from "./recipe.js";
import { FILE_KINDS, upload } from "./upload.js";

const CHANGED =
  "no longer holds the files that the copied job used. A new job gets its present ones.";

export async function showForm(view, { query, signal }) {
  const { offer, start } = await outlasting(signal, () => load(query, signal));
  const [failure, status] = [h("div", { role: "alert" }), h("span", { role: "status" })];
  const [uploads, preview] = [h("div", { class: "uploads" }), new Preview(signal)];
  const send = h("button", { class: "primary" }, "Submit");
  const name = h("input", { name: "title", autocomplete: "off" });
  const merge = h("input", { name: "merge", type: "checkbox", checked: start.merge });
  const files = {
    "data.train": h("input", { type: "file" }),
    "data.eval": h("input", { type: "file" }),
  };
  const parts = {
    name: field("Name", name),
    trainFile: field("Or upload a file to train on", files["data.train"], FILE_KINDS),
    evalFile: field("Or upload a file to hold out", files["data.eval"]),
    data: [uploads, preview.element],
    merge: h("label", {}, merge, " Merge the adapter into its base afterwards"),
  };
  const draft = new Draft({ offer, parts, recipe: start.recipe, signal, onchange });
  const text = field(
    "Recipe, in YAML or JSON",
    draft.editor,
    "It is the same job as the form's, and takes any other setting too.",
  );
  const form = h(
    "form",
    {},
    start.changed?.map((dataset) => notice("warning", `${dataset} ${CHANGED}`)),
    h(
      "div",
      { class: "views" },
      draft.form.element,
      h("div", { class: "card stack" }, text, draft.failure),
    ),
    h("div", { class: "submit" }, failure, h("div", { class: "actions" }, send, status)),
  );
  const heading = h(
    "div",
    { class: "heading" },
    h("h1", {}, "New job"),
    button("Start over", startOver),
  );
  fill(view, heading, form);

  function onchange(recipe) {
    name.placeholder = defaultName(recipe);
    parts.merge.hidden = merge.disabled = settingOf(recipe, "model.lora") === undefined;
    preview.follow(recipe);
    fill(failure);
  }

  // What was typed outlasts a reload or a visit to another view, until it is submitted.
  const storageKey = `burnish-draft?${query}`;
  const [untouched, stored] = [typed(), sessionStorage.getItem(storageKey)];
  let isDiscarded = false;
  if (stored) {
    [draft.editor.value, name.value, merge.checked] = JSON.parse(stored);
    draft.read().catch(() => {});
  }
  addEventListener("pagehide", store, { signal });
  signal.addEventListener("abort", store);

  function typed() {
    return JSON.stringify([draft.editor.value, name.value, merge.checked]);
  }

  function store() {
    if (isDiscarded || typed() === untouched) sessionStorage.removeItem(storageKey);
    else sessionStorage.setItem(storageKey, typed());
  }

  function startOver() {
    isDiscarded = true;
    dispatchEvent(new HashChangeEvent("hashchange"));
  }

  /** One thing happens at a time, so a job never goes without an upload that was chosen for it. */
  async function busy(doing, work) {
    const lock = (isLocked) => {
      for (const control of [send, ...Object.values(files)]) control.disabled = isLocked;
      fill(status, isLocked && doing);
    };
    lock(true);
    return work().finally(() => lock(false));
  }

  async function use(key, file) {
    await draft.read(); // Nothing is uploaded for a recipe that cannot take it.
    const stored = await upload(file, offer);
    const choice = [sourceOf(stored), stored.dataset];
    offer.data.push(choice);
    // The names of the columns are kept, since they were chosen for this data's form.
    const columns = settingOf(await draft.read(), `${key}.columns`);
    await draft.set(key, columns ? { path: choice[0], columns } : choice[0]);
    const discard = button(
      "Delete the upload",
      reporting(failure, async () => {
        await call(`api/v1/datasets/${stored.dataset}`, { method: "DELETE" });
        offer.data.splice(offer.data.indexOf(choice), 1);
        line.remove();
        for (const role of Object.keys(files)) {
          const source = settingOf(await draft.read(), role);
          await draft.set(role, (source?.path ?? source) === choice[0] ? undefined : source);
        }
      }),
    );
    const line = h(
      "div",
      { class: "actions" },
      `Uploaded ${file.name} as ${stored.dataset}.`,
      discard,
    );
    uploads.append(line);
  }

  const refusal = uploads.appendChild(h("div", { role: "alert" }));
  for (const [key, input] of Object.entries(files)) {
    const take = reporting(refusal, () => busy("Uploading…", () => use(key, input.files[0])));
    input.onchange = async () => {
      if (!input.files.length) return;
      await take();
      input.value = "";
      uploads.scrollIntoView({ block: "center" }); // The verdict would be below the screen's edge.
    };
  }
  form.onsubmit = reporting(failure, async (event) => {
    event.preventDefault();
    await busy("Checking the recipe and the data…", async () => {
      const recipe = await draft.read();
      const json = {
        recipe,
        name: name.value || name.placeholder,
        merge: merge.checked && !merge.disabled,
      };
      const job = await call("api/v1/jobs", { json }).catch(watchForReturn);
      isDiscarded = true;
      store();
      if (!signal.aborted) location.hash = `#/jobs/${job.id}`;
    });
  });

  /** A submission is not sent again by itself, since the first may have arrived. */
  function watchForReturn(error) {
    const advice = notice(
      "warning",
      "The server is back. Unless the job is in the list, submit it again.",
    );
    if (error.status === 0)
      outlasting(signal, () => call("api/v1/registry")).then(
        () => fill(failure, advice),
        () => {},
      );
    throw error;
  }
}

/** The address may name a job to copy, a model to train further, or data to train on. */
async function load(query, signal) {
  const [registry, jobs, data] = await Promise.all([
    call("api/v1/registry", { signal }),
    finishedJobs(query.get("model"), signal),
    dataChoices(signal),
  ]);
  const results = jobChoices(jobs).map(([id, label]) => [id, `the result of ${label}`]);
  const offer = {
    ...registry,
    data,
    models: [...registry.models.map((name) => [name, name]), ...results],
  };
  if (query.has("from")) {
    const copy = `page/jobs/${encodeURIComponent(query.get("from"))}/copy`;
    return { offer, start: await call(copy, { signal }) };
  }
  const base = jobs.find((job) => job.id === query.get("model"));
  const method = base?.recipe.method.name ?? Object.keys(registry.methods)[0];
  const recipe = newRecipe(base?.id ?? registry.models[0], method);
  return {
    offer,
    start: { recipe: withSetting(recipe, "data.train", query.get("data") ?? undefined) },
  };
}

function defaultName(recipe) {
  const [source] = [settingOf(recipe, "data.train")].flat();
  const [first, second] = textOf(source?.path ?? source).split("/");
  const method = textOf(settingOf(recipe, "method.name"));
  return (first ? `${method} on ${second ?? first}` : method).slice(0, 255);
}
