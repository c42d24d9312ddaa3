// A chart for each of a job's metrics, with its held-out scores and their intervals.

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
  #lines = [];
  #attempt = null;
  #charts = new Map();
  #grid = h("div", { class: "charts" });
  #all = h("input", { type: "checkbox", onchange: () => this.#draw() });
  element = section("Curves", this.#grid, h("label", {}, this.#all, " All metrics"));

  constructor(read) {
    this.read = read;
  }

  async refresh(job) {
    // A job that resumes goes back to its checkpoint, and the last line may gain scores.
    const [last, attempt] = [this.#lines.at(-1)?.step ?? 0, `${job.attempts} ${job.status}`];
    const after = attempt === this.#attempt && job.step >= last ? Math.max(0, last - 1) : 0;
    const { metrics } = await this.read(`/metrics?after=${after}`);
    this.#lines = this.#lines.filter((line) => line.step <= after).concat(metrics);
    this.#attempt = attempt;
    this.#draw();
  }

  #draw() {
    const series = seriesIn(this.#lines);
    const isUsual = (name) =>
      rank(name) !== OTHERS || (series.get(name).train.length && !DETAILS.test(name));
    const names = [...series.keys()].sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
    const [usual, details] = [names.filter(isUsual), names.filter((name) => !isUsual(name))];
    const charts = (this.#all.checked ? [...usual, ...details] : usual).map((name) => {
      if (!this.#charts.has(name)) this.#charts.set(name, new Chart(name));
      return this.#charts.get(name).draw(series.get(name));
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
  const series = new Map();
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
      if (!series.has(name)) series.set(name, { train: [], heldOut: [] });
      const [low, high] = [line[`${key}_low`], line[`${key}_high`]];
      const points = series.get(name)[heldOut ? "heldOut" : "train"];
      points[before ? "unshift" : "push"]({ step: before ? 0 : line.step, value, low, high });
    }
  }
  return series;
}
