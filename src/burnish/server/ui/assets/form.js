// The form shows a part of a recipe. Changing a control changes that part, and what must go with it.

import { field, fill, h, option, update } from "./dom.js";
import { settingOf, settingsIn, textOf, withSetting } from "./recipe.js";

const WEIGHTS = [
  ["lora", "a LoRA adapter"],
  ["all", "all weights"],
];
const HELD_OUT_SHARE = 0.1;

export const newRecipe = (model, method) => ({
  model: { name: model, lora: {} },
  method: { name: method },
  data: { eval_ratio: HELD_OUT_SHARE },
});

/** Each control is named by the key of its setting. */
export class Form {
  #controls = {};
  #others = h("small", { class: "others" });

  /** `parts` are elements that have a place in the form, but are no settings. */
  constructor(offer, parts, onchange) {
    const choice = (name, required) => (this.#controls[name] = h("select", { name, required }));
    // A browser's number field would read 0,001 as 1, and a slip such as 1e- as no value.
    const text = (name, placeholder = "default") =>
      (this.#controls[name] = h("input", { name, placeholder, autocomplete: "off" }));
    const column = (use) =>
      field(`Column with the ${COLUMNS[use]}`, text(`data.columns.${use}`, "automatic"));
    const group = (title, fields, ...more) =>
      h(
        "section",
        { class: "card stack" },
        h("h2", {}, title),
        h("div", { class: "fields" }, fields),
        more,
      );
    const groups = [
      group("What to train", [
        parts.name,
        field("Model", choice("model.name", true)),
        field("Method", choice("method.name", true)),
        field("Reward", choice("reward"), "It scores each response."),
        field("Teacher", choice("method.teacher")),
      ]),
      group(
        "Data",
        [
          field("Training data", choice("data.train", true)),
          parts.trainFile,
          field("Held-out data", choice("data.eval"), "It is scored, and never trained on."),
          parts.evalFile,
          field(
            "Share to hold out",
            text("data.eval_ratio", "none"),
            "0.1 is a tenth of the rows.",
          ),
          Object.keys(COLUMNS).map(column),
        ],
        parts.data,
      ),
      group(
        "Training",
        [
          field("Weights", choice("model.lora", true)),
          field("LoRA rank", text("model.lora.rank")),
          field("Steps", text("train.steps", "one pass over the data")),
          field("Batch size", text("train.batch_size"), "Rows in each step."),
          field("Learning rate", text("optimizer.lr")),
          field("Score every", text("eval.every", "only before and after"), "In steps."),
          field("Longest response", text("sampling.max_new_tokens"), "In tokens."),
        ],
        parts.merge,
        this.#others,
      ),
    ];
    this.offer = offer;
    this.element = h("fieldset", {}, groups);
    this.element.oninput = ({ target }) => {
      if (this.#controls[target.name] === target) onchange(target.name, valueOf(target));
    };
  }

  show(recipe) {
    const { methods, models, data, rewards } = this.offer;
    const offered = {
      "model.name": models,
      "model.lora": WEIGHTS,
      "method.name": Object.entries(methods).map(([name, { title }]) => [
        name,
        `${name}: ${title}`,
      ]),
      "data.train": data,
      "data.eval": data,
      reward: rewards.map((name) => [name, name]),
      "method.teacher": models,
    };
    const bringsOwn =
      isTask(recipe) && !settingOf(recipe, "data.eval_ratio") && recipe.data.eval !== null;
    const unset = { "data.eval": bringsOwn ? "the task's own" : "a share of the training data" };
    for (const [key, control] of Object.entries(this.#controls)) {
      const value = settingOf(recipe, key);
      if (key === "model.lora") showChoice(control, WEIGHTS, value === undefined ? "all" : "lora");
      else if (offered[key]) showChoice(control, offered[key], value, unset[key]);
      else if (control !== document.activeElement) control.value = textOf(value);
      const isHidden = value === undefined && !applies(methods, recipe, key);
      control.disabled = control.parentElement.hidden = isHidden;
    }
    const others = settingsIn(recipe)
      .map(([key]) => key)
      .filter((key) => !this.#shows(key));
    this.#others.hidden = !others.length;
    fill(this.#others, `The recipe also sets ${others.join(", ")}.`);
  }

  #shows(key) {
    const isPartOfChoice = (shown) => shown !== "model.lora" && key.startsWith(`${shown}.`);
    return Object.keys(this.#controls).some((shown) => shown === key || isPartOfChoice(shown));
  }
}

const COLUMNS = {
  prompt: "prompt",
  answer: "answer",
  chosen: "better reply",
  rejected: "worse reply",
};

/** A value that the server does not offer, such as a list, is shown as one more option. */
function showChoice(select, offered, value, unset = "choose…") {
  const [choices, text] = [[...offered], textOf(value)];
  const found = choices.find(([name]) => name === text);
  // A dataset of one file is offered as that file, under the dataset's name.
  const [chosen] = found ??
    choices.find(([name, label]) => label === text && name.startsWith(`${text}/`)) ?? [text];
  if (chosen && !choices.some(([name]) => name === chosen)) choices.unshift([chosen, chosen]);
  if (!chosen || !select.required) choices.unshift(["", unset]);
  update(
    select,
    choices.map((pair) => option(...pair)),
  );
  select.value = chosen;
}

/** What is typed but is no number stays text, which the server refuses by its key. */
function valueOf({ name, type, value }) {
  if (name === "model.lora") return value === "lora" ? {} : undefined;
  if (value.trim() === "") return undefined;
  const isAmount = type === "text" && !name.startsWith("data.columns.");
  return isAmount && Number.isFinite(Number(value)) ? Number(value) : value;
}

function conditions(methods, recipe) {
  const { row_kind: rows = "", keys = [] } = methods[settingOf(recipe, "method.name")] ?? {};
  const [samples, hasTeacher] = [rows === "prompts", keys.includes("teacher")];
  return {
    reward: samples && !hasTeacher,
    "method.teacher": hasTeacher,
    "sampling.max_new_tokens": samples,
    "model.lora.rank": settingOf(recipe, "model.lora") !== undefined,
    "data.eval_ratio": settingOf(recipe, "data.eval") === undefined,
    "data.columns.answer": !rows.endsWith("pairs"),
    "data.columns.chosen": rows.endsWith("pairs"),
    "data.columns.rejected": rows.endsWith("pairs"),
  };
}

const applies = (methods, recipe, key) => conditions(methods, recipe)[key] ?? true;

function isTask(recipe) {
  const source = settingOf(recipe, "data.train");
  return textOf(source?.path ?? source).startsWith("task:");
}

/** Return the recipe with one setting changed, and without those that then no longer apply. */
export function changed({ methods }, recipe, key, value) {
  let next = withSetting(recipe, key, value);
  for (const [other, applied] of Object.entries(conditions(methods, recipe))) {
    const isDropped = applied && !applies(methods, next, other);
    if (isDropped && settingOf(next, other) !== undefined) next = withSetting(next, other);
  }
  const needsShare = (one) => !isTask(one) && settingOf(one, "data.eval") === undefined;
  if (needsShare(next) === needsShare(recipe)) return next;
  return withSetting(next, "data.eval_ratio", needsShare(next) ? HELD_OUT_SHARE : undefined);
}
