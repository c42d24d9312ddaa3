// Several jobs side by side: their held-out scores, the settings that differ, and their curves.

import { call, isOver, jobPath, poll } from "./api.js";
import { labelsOf } from "./catalog.js";
import { Curves } from "./curves.js";
import { badge, fill, h, notice, section, update } from "./dom.js";
import { number } from "./format.js";
import { settingOf, settingsIn, textOf } from "./recipe.js";
import { BETTER, estimate, nameOf, summaryOf } from "./scores.js";
import { Table } from "./table.js";

export const MAX_COMPARED = 8; // There are so many colors.

export async function showComparison(view, { query, signal }) {
  const ids = [...new Set(query.getAll("job"))];
  if (ids.length < 2 || ids.length > MAX_COMPARED) {
    throw new Error(`Tick 2 to ${MAX_COMPARED} jobs in the list to compare them.`);
  }
  const [scores, settings, legend] = [h("div", {}), h("div", {}), h("div", { class: "legend" })];
  const curves = new Curves(signal, legend);
  const sections = [section("Held-out scores", scores), section("Settings that differ", settings)];
  fill(
    view,
    h("div", { class: "heading" }, h("h1", {}, `${ids.length} jobs compared`)),
    sections,
    curves.element,
  );

  await poll(signal, async () => {
    const jobs = await Promise.all(ids.map((id) => call(jobPath(id), { signal })));
    const summaries = await Promise.all(jobs.map((job) => summaryOf(job, signal)));
    const labels = labelsOf(jobs);
    const names = () =>
      jobs.map(({ id }, n) => h("a", { href: `#/jobs/${id}`, class: `key job-${n}` }, labels[n]));
    update(scores, scoresOf(jobs, summaries, names()));
    update(settings, differences(jobs, names()));
    update(legend, names());
    await curves.refresh(jobs);
    return jobs.every(isOver);
  });
}

function scoresOf(jobs, summaries, names) {
  const metrics = [...new Set(summaries.flatMap(({ scores }) => scores.map(nameOf)))];
  const cells = ({ scores, step }, n) => [
    names[n],
    [badge(jobs[n].status), step && h("small", {}, ` scored at step ${number(step)}`)],
    ...metrics.map((metric) => {
      const score = scores.find((own) => nameOf(own) === metric);
      const before =
        score?.before &&
        h("div", { class: "before" }, "before training ", estimate(score, "before"));
      return h("div", {}, estimate(score, "after"), before);
    }),
  ];
  const scored = summaries.filter(({ rows }) => rows);
  const areUnlike = new Set(scored.map(({ rows, rows_hash: hash }) => `${rows} ${hash}`)).size > 1;
  return [
    areUnlike && notice("warning", UNLIKE),
    new Table(["Job", "Status", ...metrics]).show(
      summaries.map((summary, n) => [jobs[n].id, cells(summary, n)]),
    ),
    h("small", {}, metrics.length ? BETTER : "None of these jobs has a held-out score."),
  ];
}

const UNLIKE =
  "These jobs held out different rows, or read them as different tokens, so their scores do not compare.";

function differences(jobs, names) {
  const recipes = jobs.map(({ recipe, merge }) => ({ ...recipe, merge }));
  const keys = [...new Set(recipes.flatMap((recipe) => settingsIn(recipe).map(([key]) => key)))];
  const rows = keys
    .map((key) => [key, recipes.map((recipe) => textOf(shown(recipe, key)))])
    .filter(([, values]) => new Set(values).size > 1)
    .map(([key, values]) => [
      key,
      [h("code", {}, key), ...values.map((text) => text || h("small", {}, "not set"))],
    ]);
  return rows.length
    ? new Table(["Setting", ...names]).show(rows)
    : h("p", { class: "card" }, "Their recipes are the same.");
}

/** Whether there is an adapter is one difference, and each of its settings is another. */
const shown = (recipe, key) =>
  key === "model.lora" ? settingOf(recipe, key) !== undefined : settingOf(recipe, key);
