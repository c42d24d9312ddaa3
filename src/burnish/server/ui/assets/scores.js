// Held-out scores, each with its 95% interval.

import { call } from "./api.js";
import { fill, h, section, update } from "./dom.js";
import { count, number } from "./format.js";
import { Table } from "./table.js";

export const summaryOf = (job, signal) => call(`page/jobs/${job.id}/summary`, { signal });

export const nameOf = (score) => score.name.replaceAll("_", " ");

/** `stage` is before, after or test. */
export function estimate(score, stage) {
  if (!score?.[stage]) return "–";
  const { value, low, high } = score[stage];
  const text = (amount) => (score.is_percent ? `${(100 * amount).toFixed(1)}%` : number(amount));
  const interval =
    low === null || high === null
      ? "too few rows for an interval"
      : `${text(low)} to ${text(high)}`;
  return h(
    "span",
    { class: "estimate" },
    h("b", {}, text(value)),
    " ",
    h("small", {}, `(${interval})`),
  );
}

export const BETTER =
  "A lower loss is better, and a higher accuracy or reward. In brackets are 95% intervals.";

export class Scores {
  #content = h("div", {});
  element = section("Held-out scores", this.#content);

  show(job, { scores, step, rows }) {
    const isComplete = job.status === "completed";
    this.element.hidden = !scores.length && !isComplete;
    if (!scores.length)
      return fill(
        this.#content,
        h("p", { class: "card" }, "Nothing was held out, so there is no score."),
      );
    const stages = {
      before: "Before training",
      after: isComplete ? "The trained model" : `At step ${number(step)}`,
      test: "On the test rows",
    };
    const shown = Object.keys(stages).filter((stage) => scores.some((score) => score[stage]));
    const table = new Table(["Score", ...shown.map((stage) => stages[stage])]);
    const cells = (score) => [nameOf(score), ...shown.map((stage) => estimate(score, stage))];
    const notes = [
      isComplete &&
        step &&
        step !== job.step &&
        `The trained model is that of step ${number(step)}, which scored best.`,
      rows && `${count(rows, "row")} ${rows === 1 ? "was" : "were"} held out.`,
      BETTER,
    ];
    update(
      this.#content,
      table.show(scores.map((score) => [score.name, cells(score)])),
      h("small", {}, notes.filter(Boolean).join(" ")),
    );
  }
}
