// One job, followed until it is over.

import { call, canChat, isOver, jobPath, poll } from "./api.js";
import { confirmed } from "./confirm.js";
import { Curves } from "./curves.js";
import { badge, button, fill, followingEnd, h, notice, reporting, section, update } from "./dom.js";
import { duration, moment, titleOf, yaml } from "./format.js";
import { progress, ticked } from "./jobs.js";
import { Samples } from "./samples.js";
import { Scores, summaryOf } from "./scores.js";
import { sharing } from "./sharing.js";

const LOG_TAIL_BYTES = 200_000;

export async function showJob(view, { id, signal }) {
  const read = (rest) => call(`${jobPath(id)}${rest}`, { signal });
  const [title, actions] = [h("div", { class: "title" }), h("div", { class: "actions" })];
  const [failure, overview] = [h("div", { role: "alert" }), h("div", {})];
  const [recipe, history] = [h("pre", { class: "card text" }), h("ol", { class: "card history" })];
  const [curves, samples, log] = [new Curves(signal), new Samples(id, signal), new Log(read)];
  const scores = new Scores();
  let registry;

  await poll(signal, async () => {
    const job = await read("");
    registry ??= await call("api/v1/registry", { signal });
    const summary = await summaryOf(job, signal);
    const isOwn = registry.key === null || registry.key === job.owner;
    if (!view.hasChildNodes()) {
      const halves = [section("Recipe", recipe), section("History", history)];
      const ends = h("div", { class: "halves" }, halves);
      const heading = h("div", { class: "heading" }, title, actions);
      const parts = [scores, curves, samples, log].map((part) => part.element);
      fill(view, heading, failure, overview, parts, ends);
      if (registry.key && isOwn) view.append(sharing(job));
    }
    document.title = `${titleOf(job)} · Burnish`;
    update(title, h("h1", {}, titleOf(job)), badge(job.status));
    update(actions, buttons(job, registry, isOwn, failure));
    update(overview, facts(job), notices(job, summary));
    scores.show(job, summary);
    update(recipe, yaml(job.recipe));
    update(history, job.events.map(historyLine));
    await Promise.all([curves.refresh([job]), samples.refresh(), log.refresh()]);
    return isOver(job);
  });
}

function buttons(job, registry, isOwn, failure) {
  const act = (label, action, kind) =>
    button(
      label,
      reporting(failure, () => action(job)),
      kind,
    );
  const link = (label, href, kind = "") => h("a", { class: `button ${kind}`, href }, label);
  const isComplete = job.status === "completed";
  return [
    isComplete &&
      canChat(job, registry) &&
      link("Chat with it", `#/chat?model=${job.id}`, "primary"),
    isComplete && act("Download", download),
    isComplete && link("Train it further", `#/new?model=${job.id}`),
    link("Copy to a new job", `#/new?from=${job.id}`),
    isOwn && ["queued", "running"].includes(job.status) && act("Cancel", cancel, "danger"),
    isOwn && isOver(job) && act("Delete", remove, "danger"),
  ];
}

/** A link cannot carry the key, and a model may not fit in the page's memory: hence a ticket. */
async function download(job) {
  const { url } = await call(`page/jobs/${job.id}/ticket`, { method: "POST" });
  h("a", { href: url, download: true }).click();
}

async function cancel(job) {
  if (await confirmed("Cancel this job?", "It ends without a model.", "Cancel the job")) {
    await call(`${jobPath(job.id)}/cancel`, { method: "POST" });
  }
}

async function remove(job) {
  if (await confirmed("Delete this job?", "Its model and its files go too.", "Delete the job")) {
    await call(jobPath(job.id), { method: "DELETE" });
    ticked.delete(job.id);
    location.hash = "#/jobs";
  }
}

function facts(job) {
  const base = job.bases[job.labels.base_model];
  const known = Object.entries({
    Progress: progress(job),
    Method: job.recipe.method.name,
    Model: base ? h("a", { href: `#/jobs/${base}` }, job.labels.base_model) : job.labels.base_model,
    Data: job.labels.dataset,
    "Time running": job.started_at && duration(job.seconds),
    Submitted: moment(job.created_at) + (job.owner ? ` by ${job.owner}` : ""),
    Id: job.id,
  }).filter(([, value]) => value);
  const items = known.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", { class: "card facts" }, items);
}

const notices = (job, { warnings, stopped_early: cause }) => [
  job.error && notice("error", job.error),
  Boolean(cause) && notice("queued", `It stopped early: ${cause}`),
  warnings.map((warning) => notice("warning", warning)),
];

const historyLine = ({ at, status, message }) =>
  h("li", {}, h("small", {}, moment(at)), badge(status), h("span", {}, message));

class Log {
  #offset = -LOG_TAIL_BYTES;
  #text = h("pre", { class: "card text log", tabindex: 0 });
  element = section("Log", this.#text);

  constructor(read) {
    this.read = read;
  }

  async refresh() {
    for (;;) {
      const { text, offset } = await this.read(`/logs?offset=${this.#offset}`);
      if (this.#offset < 0 && offset > LOG_TAIL_BYTES) {
        this.#text.append("[For the earlier lines, run: burnish jobs logs]\n");
      }
      this.#offset = offset;
      if (!text) return;
      followingEnd(this.#text, () => this.#text.append(text));
    }
  }
}
