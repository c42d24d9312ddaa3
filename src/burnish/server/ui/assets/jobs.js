// The list of jobs, newest first.

import { call, isOver, poll } from "./api.js";
import { labelsOf } from "./catalog.js";
import { Checkpoints } from "./checkpoints.js";
import { MAX_COMPARED } from "./compare.js";
import { badge, empty, fill, h, update } from "./dom.js";
import { count, moment, number } from "./format.js";
import { estimate, nameOf, summaryOf } from "./scores.js";
import { Table } from "./table.js";

const PAGE_SIZE = 20;
const STATUSES = ["queued", "running", "completed", "failed", "cancelled"];
const COLUMNS = ["Job", "Status", "Progress", "Held-out score", "Submitted"];

/** These jobs are ticked for a comparison. They stay so on other pages of the list. */
export const ticked = new Set();

export async function showJobs(view, { query, signal }) {
  const status = STATUSES.find((known) => known === query.get("status")) ?? "";
  const page = Math.max(1, Number.parseInt(query.get("page"), 10) || 1);
  const [table, footer, compare] = [
    new Table(COLUMNS),
    h("div", {}),
    h("div", { class: "actions" }),
  ];
  const heading = h("div", { class: "heading" }, h("h1", {}, "Jobs"), filters(status));
  const checkpoints = new Checkpoints(signal);
  fill(view, heading, compare, table.element, footer, checkpoints.element);

  const wanted = new URLSearchParams({ offset: (page - 1) * PAGE_SIZE, limit: PAGE_SIZE });
  if (status) wanted.set("status", status);
  if (status === "running") wanted.append("status", "cancelling");
  const finalSummaries = new Map();
  let rows = [];

  /** Only a job that has a model, or may yet get one, has a score. */
  async function summaryIfAny(job) {
    if (!["running", "completed"].includes(job.status)) return null;
    const unlessDeleted = (error) => (error.status === 404 ? null : Promise.reject(error));
    const summary =
      finalSummaries.get(job.id) ?? (await summaryOf(job, signal).catch(unlessDeleted));
    if (isOver(job)) finalSummaries.set(job.id, summary);
    return summary;
  }

  function showTicks() {
    for (const box of table.element.querySelectorAll("input")) box.checked = ticked.has(box.value);
    compare.hidden = rows.length < 2 && !ticked.size;
    update(compare, comparison(showTicks));
  }

  table.element.onchange = ({ target }) => {
    ticked[target.checked ? "add" : "delete"](target.value);
    showTicks();
  };
  await poll(signal, async () => {
    const { jobs, total } = await call(`api/v1/jobs?${wanted}`, { signal });
    const [labels, summaries] = [labelsOf(jobs), await Promise.all(jobs.map(summaryIfAny))];
    rows = jobs.map((job, n) => [job.id, cells(job, labels[n], summaries[n])]);
    table.show(rows);
    showTicks();
    update(footer, total ? pager(status, page, total) : nothing(status));
    if (!status && page === 1) await checkpoints.refresh();
  });
}

const address = (status, page = 1) => `#/jobs?${new URLSearchParams({ status, page })}`;

function filters(chosen) {
  const links = ["", ...STATUSES].map((status) =>
    h("a", { href: address(status), "aria-current": status === chosen && "true" }, status || "all"),
  );
  return h("nav", { class: "tabs", "aria-label": "Filter by status" }, links);
}

function comparison(showTicks) {
  const isReady = ticked.size >= 2 && ticked.size <= MAX_COMPARED;
  const href = isReady && `#/compare?${new URLSearchParams([...ticked].map((id) => ["job", id]))}`;
  const untick = () => showTicks(ticked.clear());
  return [
    h(
      "a",
      { class: `button ${isReady ? "primary" : ""}`, href },
      isReady ? `Compare ${ticked.size} jobs` : "Compare",
    ),
    ticked.size > 0 && h("button", { onclick: untick }, "Untick all"),
    !isReady && h("small", {}, `Tick 2 to ${MAX_COMPARED} jobs to compare them.`),
  ];
}

function cells(job, label, summary) {
  const box = h("input", {
    type: "checkbox",
    value: job.id,
    "aria-label": `Compare ${label}`,
  });
  const link = h("a", { href: `#/jobs/${job.id}`, class: "name" }, label);
  const what = h(
    "small",
    { class: "name" },
    `${job.recipe.method.name} of ${job.labels.base_model}`,
  );
  const warnings = summary?.warnings.length;
  return [
    h("div", { class: "job" }, box, h("div", {}, link, what)),
    [
      badge(job.status),
      warnings > 0 && h("small", { class: "caution" }, ` ${count(warnings, "warning")}`),
    ],
    progress(job),
    summary ? headline(job, summary) : "–",
    [moment(job.created_at), job.owner && h("small", {}, ` by ${job.owner}`)],
  ];
}

function headline({ latest }, { scores }) {
  const score = scores.find(({ after }) => after);
  if (score) return [`${nameOf(score)} `, estimate(score, "after")];
  const metric = ["reward", "loss"].find((name) => name in latest);
  // After a skipped step, the latest values are those of an earlier one.
  const value = latest.skipped ? "not finite" : number(latest[metric]);
  return metric ? h("small", {}, `none; training ${metric} ${value}`) : "–";
}

export function progress({ step, steps }) {
  const bar = h("progress", { value: step, max: steps || 1, "aria-label": "Steps done" });
  return h("span", { class: "progress" }, bar, `${number(step)} / ${number(steps)}`);
}

function pager(status, page, total) {
  const pages = Math.ceil(total / PAGE_SIZE);
  const link = (label, to) =>
    h("a", { class: "button", href: to >= 1 && to <= pages && address(status, to) }, label);
  return h(
    "nav",
    { class: "actions pager", "aria-label": "Pages" },
    h("span", {}, `${count(total, "job")}, page ${page} of ${pages}`),
    link("Newer", Math.min(page - 1, pages)),
    link("Older", page + 1),
  );
}

const nothing = (status) =>
  status
    ? empty(`No job is ${status}.`)
    : empty("There are no jobs yet. ", h("a", { href: "#/new" }, "Submit one"), ".");
