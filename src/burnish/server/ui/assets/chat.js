// Talk to a registered model or a job's result, through the OpenAI-compatible route.

import { call, canChat, events, outlasting, request } from "./api.js";
import { finishedJobs, jobChoices } from "./catalog.js";
import { button, empty, field, fill, followingEnd, h, reporting } from "./dom.js";

export async function showChat(view, { query, signal }) {
  const models = await outlasting(signal, () => modelOptions(query.get("model"), signal));
  const settings = settingsForm(models);
  const [failure, chat] = [h("div", { role: "alert" }), new Chat(settings.elements, signal)];
  const input = h("textarea", { rows: 2, required: true, "aria-label": "Message" });
  input.placeholder = "Enter sends, and Shift+Enter starts a line.";
  const send = h("button", { class: "primary" }, "Send");
  const stop = h("button", { type: "button", hidden: true, onclick: () => chat.stop() }, "Stop");
  const composer = h("form", { class: "composer" }, input, send, stop);
  const heading = h("div", { class: "heading" }, h("h1", {}, "Chat"), button("New chat", restart));
  const pane = h("div", { class: "card talk" }, chat.transcript, failure, composer);
  fill(view, heading, h("div", { class: "chat" }, pane, settings));

  function restart() {
    chat.clear();
    fill(failure);
  }

  settings.elements.model.onchange = restart;
  input.onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    composer.requestSubmit();
  };
  composer.onsubmit = reporting(failure, async (event) => {
    event.preventDefault();
    if (send.hidden || !settings.reportValidity()) return;
    const text = input.value;
    [input.value, send.hidden, stop.hidden] = ["", true, false];
    input.focus();
    try {
      await chat.ask(text);
    } catch (error) {
      input.value ||= text;
      throw error;
    } finally {
      [send.hidden, stop.hidden] = [false, true];
    }
  });
  input.focus();
}

async function modelOptions(chosen, signal) {
  const [registry, jobs, { checkpoints }] = await Promise.all([
    call("api/v1/registry", { signal }),
    finishedJobs(chosen, signal),
    call("api/v1/checkpoints", { signal }),
  ]);
  // A name that is not listed stays chosen, so that no other model answers in its place.
  const isListed = registry.models.includes(chosen) || jobs.some((job) => job.id === chosen);
  const paths = checkpoints.map((checkpoint) => checkpoint.tinker_path);
  if (chosen && !isListed && !paths.includes(chosen)) paths.push(chosen);
  const groups = {
    "Results of jobs": jobChoices(jobs.filter((job) => canChat(job, registry))),
    "Tinker checkpoints": paths.map((path) => [
      path,
      path.replace(/^tinker:..(.{8}).*?\/(.*)/, "$2 ($1)"),
    ]),
    "Base models": registry.models.map((name) => [name, name]),
  };
  const choice = ([value, label]) => h("option", { value, selected: value === chosen }, label);
  return Object.entries(groups).map(
    ([label, choices]) => choices.length > 0 && h("optgroup", { label }, choices.map(choice)),
  );
}

function settingsForm(models) {
  const amount = (name, more) => h("input", { name, type: "number", ...more });
  const system = h("textarea", { name: "system", rows: 3, placeholder: "as in training" });
  const range = { value: 0.7, min: 0, max: 2, step: "any", required: true };
  return h(
    "form",
    { class: "card stack", "aria-label": "Settings" },
    field("Model", h("select", { name: "model", required: true }, models)),
    field("System prompt", system),
    field("Temperature", amount("temperature", range)),
    field("Longest reply", amount("limit", { min: 1, placeholder: "default" }), "In tokens."),
  );
}

class Chat {
  #messages = [];
  #stopping = new AbortController();
  transcript = h("div", { class: "transcript", role: "log", tabindex: 0, "aria-label": "Chat" });

  constructor(settings, signal) {
    this.settings = settings;
    signal.addEventListener("abort", () => this.stop());
    this.clear();
  }

  stop() {
    this.#stopping.abort();
  }

  clear() {
    this.stop();
    this.#messages = [];
    fill(this.transcript, empty("A model takes a moment to load for its first reply."));
  }

  /** The exchange stays if the reply ends or is stopped, and is taken back if it fails. */
  async ask(text) {
    const [messages, question] = [this.#messages, { role: "user", content: text }];
    const [asked, reply] = [h("div", { class: "message user" }, text), new Reply()];
    this.transcript.querySelector(".empty")?.remove();
    this.transcript.append(asked, reply.element);
    this.transcript.scrollTop = this.transcript.scrollHeight;
    try {
      await this.#stream([...messages, question], reply);
    } catch (error) {
      if (error.name !== "AbortError") {
        for (const element of [asked, reply.element]) element.remove();
        throw error;
      }
      reply.end("stopped");
    }
    messages.push(question, reply.message);
  }

  async #stream(messages, reply) {
    const { model, system, temperature, limit } = this.settings;
    const json = {
      model: model.value,
      messages: system.value ? [{ role: "system", content: system.value }, ...messages] : messages,
      temperature: Number(temperature.value),
      max_completion_tokens: limit.value ? Number(limit.value) : undefined,
      stream: true,
      stream_options: { include_usage: true },
    };
    const { signal } = (this.#stopping = new AbortController());
    for await (const chunk of events(await request("v1/chat/completions", { json, signal }))) {
      if (chunk.error) throw new Error(chunk.error.message);
      followingEnd(this.transcript, () => reply.add(chunk));
    }
  }
}

class Reply {
  #reasoning = h("div", {});
  #thoughts = h("details", { open: true }, h("summary", {}, "Reasoning"), this.#reasoning);
  #answer = h("div", { class: "answer" });
  #note = h("small", {}, "waiting…");
  #ending = "";
  element = h("div", { class: "message", "aria-busy": "true" }, this.#answer, this.#note);

  get message() {
    const [content, reasoning] = [this.#answer.textContent, this.#reasoning.textContent];
    return { role: "assistant", content, reasoning_content: reasoning || undefined };
  }

  add({ choices: [choice], usage }) {
    if (usage) return this.end(`${usage.completion_tokens} tokens${this.#ending}`);
    const { content, reasoning_content: reasoning } = choice.delta;
    fill(this.#note);
    if (reasoning && !this.#thoughts.isConnected) this.element.prepend(this.#thoughts);
    if (reasoning) this.#reasoning.append(reasoning);
    if (content) this.#answer.append(content);
    if (choice.finish_reason === "length") this.#ending = ", cut off";
  }

  end(note) {
    fill(this.#note, note);
    this.element.ariaBusy = "false";
  }
}
