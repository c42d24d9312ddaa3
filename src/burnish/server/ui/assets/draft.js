// The recipe that is being written. The form and the text are two views of it.

import { call, outlasting } from "./api.js";
import { fill, h, notice } from "./dom.js";
import { changed, Form } from "./form.js";
import { yaml } from "./format.js";

const PAUSE_MILLISECONDS = 400;

export class Draft {
  #recipe;
  /** This is the text that the recipe was last written as, or read from. */
  #text;
  #edits = Promise.resolve();
  #pause;
  editor = h("textarea", { name: "recipe", rows: 22, spellcheck: "false", required: true });
  failure = h("div", { role: "alert" });

  constructor({ offer, parts, recipe, signal, onchange }) {
    Object.assign(this, { offer, signal, onchange });
    this.form = new Form(offer, parts, (key, value) => this.set(key, value).catch(() => {}));
    this.editor.oninput = () => {
      clearTimeout(this.#pause);
      this.#pause = setTimeout(() => this.read().catch(() => {}), PAUSE_MILLISECONDS);
    };
    this.#show(recipe, (this.editor.value = yaml(recipe)));
  }

  /** Return the recipe, with all that has been typed. A failure is also shown beside the text. */
  read() {
    return this.#inTurn(() => this.#recipe);
  }

  /** The text's comments and layout last until this writes it anew. */
  set(key, value) {
    return this.#inTurn(() => {
      const recipe = changed(this.offer, this.#recipe, key, value);
      this.#show(recipe, (this.editor.value = yaml(recipe)));
    });
  }

  /** Edits wait for the server to read the text, and for each other, so that none is lost. */
  #inTurn(edit) {
    const result = this.#edits.then(() => this.#readText()).then(edit);
    this.#edits = result.catch(() => {});
    return result;
  }

  async #readText() {
    try {
      for (let text; (text = this.editor.value) !== this.#text;) {
        const parse = () => call("page/recipes/parse", { json: { text } });
        this.#show(await outlasting(this.signal, parse), text);
      }
      fill(this.failure);
    } catch (error) {
      fill(this.failure, notice("error", `${error.message}\nThe form waits until this is mended.`));
      throw error;
    } finally {
      this.form.element.disabled = this.failure.hasChildNodes();
    }
  }

  #show(recipe, text) {
    [this.#recipe, this.#text] = [recipe, text];
    this.form.show(recipe);
    this.onchange(recipe);
  }
}
