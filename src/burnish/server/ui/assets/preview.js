// What the data becomes under a recipe: its counts, its faults, and the tokens that are trained.

import { call, outlasting } from "./api.js";
import { fill, h, notice } from "./dom.js";
import { count } from "./format.js";
import { settingOf } from "./recipe.js";

const PAUSE_MILLISECONDS = 500;
// A check reads every row, so it is not repeated for a setting that cannot change them.
const RELEVANT = ["model", "method", "data", "reward", "environment", "agent", "train.max_length"];
const SPLITS = { train: "to train on", eval: "held out", test: "to test on" };

export class Preview {
  #recipe;
  #checked = "";
  #isRunning = false;
  #hasFailed = false;
  element = h("div", {
    class: "preview",
    role: "region",
    "aria-label": "Preview",
    "aria-live": "polite",
  });

  constructor(signal) {
    this.signal = signal;
  }

  /** One check runs at a time, and is followed by another if the recipe has changed meanwhile. */
  async follow(recipe) {
    this.#recipe = recipe;
    if (this.#isRunning) return;
    this.#isRunning = true;
    while (!this.signal.aborted && this.#subject() !== this.#checked) {
      this.element.ariaBusy = "true";
      const hasData = () => settingOf(this.#recipe, "data.train") !== undefined;
      if (hasData()) {
        if (!this.element.querySelector("pre"))
          fill(this.element, h("small", {}, "Checking the data…"));
        await new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));
      }
      const checked = this.#recipe;
      fill(this.element, hasData() ? await this.#check(checked) : h("small", {}, NO_DATA));
      this.#checked = this.#subject(checked);
    }
    this.element.ariaBusy = String((this.#isRunning = false));
  }

  /** After a failure, any change may be the remedy. */
  #subject(recipe = this.#recipe) {
    return JSON.stringify(this.#hasFailed ? recipe : RELEVANT.map((key) => settingOf(recipe, key)));
  }

  async #check(json) {
    const { signal } = this;
    try {
      const plan = await outlasting(signal, () => call("page/recipes/preview", { json, signal }));
      this.#hasFailed = false;
      return describe(plan);
    } catch (error) {
      this.#hasFailed = true;
      return notice("error", `This cannot be trained yet. ${error.message}`);
    }
  }
}

const NO_DATA =
  "Choose or upload training data. It is checked at once, and a few rows appear here.";

function describe({ data, warnings, samples }) {
  const sizes = Object.entries(data).map(
    ([split, { rows }]) => `${count(rows, "row")} ${SPLITS[split]}`,
  );
  const { tokens, trained_tokens: trained, formats } = data.train;
  const hasMarks = samples.flat().some(({ pieces }) => pieces.some((piece) => piece.trained));
  return [
    notice(
      "completed",
      `The data is ready: ${sizes.join(", ")}. It was read as ${Object.keys(formats).join("; ")}.`,
    ),
    !data.eval && notice("warning", "Nothing is held out, so the job gets no held-out score."),
    warnings.filter((text) => text.startsWith("data")).map((text) => notice("warning", text)),
    samples.length > 0 &&
      h(
        "p",
        {},
        "Here are a few rows, as the model reads them. ",
        hasMarks && ["It learns the ", h("mark", {}, "marked tokens"), "."],
        trained > 0 &&
          ` In all, ${trained.toLocaleString("en")} of ${count(tokens, "token")} are trained.`,
      ),
    samples.map((sequences, row) => sequences.map((sequence) => marked(sequence, row + 1))),
  ];
}

const marked = ({ label, pieces }, row) => [
  h("small", {}, label === "text" ? `Example ${row}` : `Example ${row}, ${label}`),
  h(
    "pre",
    { class: "text", tabindex: 0 },
    pieces.map(({ text, trained }) => (trained ? h("mark", {}, text) : text)),
  ),
];
