// A chart for each metric of one job or several, with held-out scores and their intervals.

import { call, jobPath } from "./api.js";
import { Chart } from "./chart.js";
import { empty, fill, h, section } from "./dom.js";

// Metrics that are in none of these lists are shown too, since the user's code may log any name.
const EPISODES = ["turns", "tool_calls", "tool_errors", "environment_failures", "agent_failures"];
const UPDATES = ["loss", "accuracy", "response_length", "entropy", "kl", "grad_norm", "lr"];
const DETAILS = new RegExp(
  "^(seconds(_(sampling|rewards|reference|teacher|critic|update))?|(sampled_)?tokens|skipped" +
    "|truncated|tied_groups|(mean_)?stale_updates|sampler_gap|kl_coef|critic_lr|loss_scale)$",
);
const COUNTED_IF_ANY = /_(failures|timeouts)$/;
const NOT_CURVES = /^(step|best_step|eval_.*_(low|high))$/;

export class Curves {
  #read = new Map();
  #series = [];
  #charts = new Map();
  #grid = h("div", { class: "charts" });
  #all = h("input", { type: "checkbox", onchange: () => this.#draw() });

  constructor(signal, legend) {
    const key = h(
      "small",
      {},
      "Solid lines are training. Dots are held-out scores, with 95% intervals.",
    );
    this.signal = signal;
    this.element = section(
      "Curves",
      [legend, key, this.#grid],
      h("label", {}, this.#all, " All metrics"),
    );
  }

  async refresh(jobs) {
    this.#series = (await Promise.all(jobs.map((job) => this.#linesOf(job)))).map(seriesIn);
    this.#draw();
  }

  async #linesOf(job) {
    const { lines = [], attempt: earlier } = this.#read.get(job.id) ?? {};
    // A job that resumes goes back to its checkpoint, and the last line may gain scores.
    const [last, attempt] = [lines.at(-1)?.step ?? 0, `${job.attempts} ${job.status}`];
    const after = attempt === earlier && job.step >= last ? Math.max(0, last - 1) : 0;
    const { metrics } = await call(`${jobPath(job.id)}/metrics?after=${after}`, {
      signal: this.signal,
    });
    const all = lines.filter((line) => line.step <= after).concat(metrics);
    this.#read.set(job.id, { lines: all, attempt });
    return all;
  }

  #draw() {
    const of = (name) =>
      this.#series.map((series) => series.get(name) ?? { train: [], heldOut: [] });
    const isUsual = (name) =>
      rank(name) !== OTHERS || (of(name).some(({ train }) => train.length) && !DETAILS.test(name));
    const names = [...new Set(this.#series.flatMap((series) => [...series.keys()]))];
    names.sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
    const [usual, details] = [names.filter(isUsual), names.filter((name) => !isUsual(name))];
    const charts = (this.#all.checked ? [...usual, ...details] : usual).map((name) => {
      if (!this.#charts.has(name)) this.#charts.set(name, new Chart(name));
      return this.#charts.get(name).draw(of(name));
    });
    const shown = this.#grid.querySelectorAll("figure");
    if (!charts.length) fill(this.#grid, empty("Curves appear after the first step."));
    else if (charts.length !== shown.length) fill(this.#grid, charts);
  }
}

const OTHERS = 2 + EPISODES.length;

/** Rewards come first, then the episodes' metrics, whatever else was logged, and the update's. */
function rank(name) {
  if (/^reward(_|$)/.test(name)) return name === "reward" ? 0 : 1;
  if (EPISODES.includes(name)) return 2 + EPISODES.indexOf(name);
  return OTHERS + 1 + UPDATES.indexOf(name);
}

/** For each metric, its points in training and on held-out rows. */
function seriesIn(lines) {
  const [series, bestStep] = [new Map(), lines.at(-1)?.best_step];
  const names = [...new Set(lines.flatMap(Object.keys))];
  const counts = names.filter((name) => COUNTED_IF_ANY.test(name) && !/^(eval|test)_/.test(name));
  const zeros = Object.fromEntries(counts.map((name) => [name, 0]));
  for (const line of lines) {
    // The test rows' scores come with intervals, unlike a test_pass_rate that a reward has logged.
    const isTested = Object.keys(line).some((key) => /^test_.*_low$/.test(key));
    for (const [key, value] of Object.entries({ ...zeros, ...line })) {
      if (typeof value !== "number" || NOT_CURVES.test(key)) continue;
      if (isTested && key.startsWith("test_")) continue;
      const [, heldOut, before, name] = key.match(/^(eval_(before_)?)?(.*)$/s);
      if (!series.has(name)) series.set(name, { train: [], heldOut: [], bestStep });
      const [low, high] = [line[`${key}_low`], line[`${key}_high`]];
      const points = series.get(name)[heldOut ? "heldOut" : "train"];
      points[before ? "unshift" : "push"]({ step: before ? 0 : line.step, value, low, high });
    }
  }
  return series;
}
