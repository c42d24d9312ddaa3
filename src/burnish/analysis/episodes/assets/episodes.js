// Episodes as conversations, and the controls that sort and filter them. view.py gives their form.

import { button, empty, fill, h, option, reporting } from "./dom.js";
import { count, number } from "./format.js";

const PAGE_SIZE = 8;
const [FIRST_SHOWN, LAST_SHOWN] = [4, 4];
const SHORT = 200;
const ORDERS = {
  latest: "Latest step",
  earliest: "Earliest step",
  lowest: "Lowest reward",
  highest: "Highest reward",
};

export class Episodes {
  #offset = 0;
  #total = 0;
  /** Once the reader has touched the list, it keeps to the episodes that there were. */
  #among = null;
  #asked = 0;
  #drawn = "";
  #cards = h("div", {});
  #failure = h("div", { role: "alert" });
  #order = h("select", { name: "order" }, Object.entries(ORDERS).map((pair) => option(...pair)));
  #outcome = h("select", { name: "outcome" });
  #reward = h("select", { name: "reward" });
  #newer = button("", () => ((this.#among = null), this.show(0)));
  #pager = new Pager(PAGE_SIZE, (offset) => this.show(offset), this.#cards);
  #form;

  /** `find(query)` answers as `EpisodeIndex.find` does. `more` are further labeled controls. */
  constructor(find, ...more) {
    this.find = find;
    this.#form = h(
      "form",
      { class: "filters", oninput: () => this.show(0), onsubmit: (e) => e.preventDefault() },
      more,
      labeled("Sort by", this.#order),
      labeled("Outcome", this.#outcome),
      labeled("Which reward", this.#reward),
      range("Reward", "reward"),
      range("Step", "step"),
    );
    const hold = () => (this.#among ??= this.#total || null);
    this.element = h(
      "div",
      { onpointerdown: hold, onfocusin: hold },
      this.#form,
      this.#failure,
      h("div", { class: "turning" }, this.#pager.element, this.#newer),
      this.#cards,
      this.#pager.footer,
    );
    this.#newer.hidden = true;
  }

  show(offset) {
    this.#offset = offset;
    return reporting(this.#failure, () => this.refresh())();
  }

  /** Returns how many episodes there are in all. */
  async refresh() {
    const given = [...new FormData(this.#form), ["among", this.#among]];
    const query = Object.fromEntries(given.filter(([, value]) => value !== "" && value !== null));
    const asked = ++this.#asked;
    const found = await this.find({ ...query, offset: this.#offset, limit: PAGE_SIZE });
    if (asked !== this.#asked) return found.total;
    this.#total = found.total;
    const newer = found.total - (this.#among ?? found.total);
    fill(this.#newer, `Show ${count(newer, "newer episode")}`).hidden = newer <= 0;
    const counted = ([name, amount]) => [name, `${name} (${number(amount)})`];
    const outcomes = Object.entries(found.outcomes).map(counted);
    offer(this.#outcome, [["", "any"], ...outcomes, ["none", "none of these"]]);
    offer(this.#reward, [["", "total"], ...found.rewards.map((name) => [name, name])]);
    this.#outcome.parentElement.hidden = !outcomes.length;
    this.#reward.parentElement.hidden = !found.rewards.length;
    this.#pager.draw(this.#offset, found.matching);
    // Drawing the same again would close what the reader has opened.
    const [{ episodes }, drawn] = [found, this.#drawn];
    this.#drawn = JSON.stringify(episodes);
    if (this.#drawn !== drawn) {
      fill(this.#cards, episodes.length ? cards(episodes) : empty("No episode matches."));
    }
    return found.total;
  }
}

/** Buttons that turn pages, above a list and again below it. */
export class Pager {
  #offset = 0;

  constructor(size, show, list) {
    const turn = (label, by) =>
      button(label, async () => {
        await show(this.#offset + by);
        if (list.getBoundingClientRect().top < 0) this.element.scrollIntoView();
      });
    const bar = () =>
      h("div", { class: "pages" }, turn("Previous", -size), turn("Next", size), h("small", {}));
    [this.size, this.element, this.footer] = [size, bar(), bar()];
    this.element.lastChild.ariaLive = "polite";
  }

  draw(offset, matching) {
    const end = Math.min(offset + this.size, matching);
    const shown = end ? `${number(offset + 1)} to ${number(end)} of ${number(matching)}` : "";
    this.#offset = offset;
    for (const [previous, next, place] of [this.element.children, this.footer.children]) {
      [previous.disabled, next.disabled] = [offset === 0, end >= matching];
      if (place.textContent !== shown) place.textContent = shown;
    }
    this.footer.hidden = matching <= this.size;
  }
}

export const labeled = (label, control) => h("label", {}, h("small", {}, label), control);

function range(label, name) {
  const bound = (end, word) =>
    h("input", {
      type: "number",
      step: "any",
      name: `${end}_${name}`,
      placeholder: word,
      "aria-label": `${label} ${word}`,
    });
  const bounds = [bound("min", "from"), bound("max", "to")];
  return h("div", { class: "range" }, h("small", {}, label), bounds);
}

/** Change a list's choices in place, which keeps the chosen one and leaves an open list open. */
function offer(select, choices) {
  const chosen = select.value;
  choices.forEach(([value, label], index) => {
    const shown = select.options[index] ?? select.appendChild(option(value));
    if (shown.textContent !== label) Object.assign(shown, { value, textContent: label });
  });
  select.length = choices.length;
  select.value = choices.some(([value]) => value === chosen) ? chosen : "";
}

/** Neighbors from one group share a card, if they opened alike. */
function cards(episodes) {
  const groups = [];
  let before;
  for (const episode of episodes) {
    const key = JSON.stringify([episode.step, episode.group, episode.opening]);
    if (key === before) groups.at(-1).push(episode);
    else groups.push([episode]);
    before = key;
  }
  const title = ({ step, group }) => `Step ${number(step)}, group ${number(group)}`;
  return groups.map((group) => card(title(group[0]), group));
}

/** Episodes of one row, side by side under their opening and the row's reference answer. */
export function card(title, episodes) {
  const [{ opening, answer }] = episodes;
  const alike = episodes.every((e) => JSON.stringify(e.opening) === JSON.stringify(opening));
  const long = episodes.some(({ messages }) => messages.length > 1);
  const replies = episodes.map((episode) => episodeOf(episode, !alike));
  return h(
    "article",
    { class: "card" },
    h("small", {}, title),
    alike && openingOf(opening),
    answer !== "" && said("reference", "reference", text(answer)),
    h("div", { class: long ? "replies long" : "replies" }, replies),
  );
}

/** A system prompt and worked examples are the same in every card, so they are folded. */
function openingOf(messages) {
  const earlier = messages.slice(0, -1);
  const onlySystem = earlier.every(({ role }) => role === "system");
  const title = onlySystem ? "System prompt" : count(earlier.length, "earlier message");
  return h(
    "div",
    { class: "prompt" },
    earlier.length > 0 && fold(title, () => earlier.map(message)),
    messages.slice(-1).map(message),
  );
}

function episodeOf(episode, withOpening) {
  const { messages, logged } = episode;
  const length = episode.opening.length;
  return h(
    "div",
    { class: "episode" },
    verdict(episode),
    episode.failures.map((reason) => h("div", { class: "text failure" }, reason)),
    withOpening && openingOf(episode.opening),
    h("div", { class: messages.length > 1 ? "turns" : "response" }, conversation(messages)),
    episode.branches.map((branch, index) =>
      fold(`Other branch ${index + 1}, ${forkOf(branch, length)}`, () =>
        h("div", { class: "turns" }, conversation(branch.messages)),
      ),
    ),
    logged.map(([name, value]) =>
      value.length > SHORT ? fold(name, () => text(value)) : said("", name, text(value)),
    ),
  );
}

function forkOf({ parent, shared }, opening) {
  if (parent) return `which shares ${count(shared, "message")} with branch ${parent}`;
  if (shared > opening) return `which forks after ${count(shared - opening, "message")}`;
  if (shared === opening) return "which forks after the opening";
  return shared ? "which forks inside the opening" : "with its own opening";
}

function verdict({ label, reward, rewards, outcomes, messages, ...episode }) {
  const turns = messages.filter(({ role }) => role === "assistant").length;
  const facts = [
    ...rewards.map(([name, value]) => `${name} ${number(value)}`),
    episode.length_penalty && `length penalty ${number(episode.length_penalty)}`,
    episode.advantage !== null && `advantage ${number(episode.advantage)}`,
    messages.length > 1 && count(turns, "turn"),
    episode.tokens !== null && count(episode.tokens, "token"),
  ];
  return h(
    "div",
    { class: "verdict" },
    label,
    reward !== null && h("b", { class: "reward" }, `reward ${number(reward)}`),
    outcomes.map((name) => h("span", { class: "outcome", "data-name": name }, name)),
    h("small", {}, facts.filter(Boolean).join(" · ")),
  );
}

/** The middle of a long conversation is folded, and its title says if an error is in there. */
function conversation(messages) {
  const middle = messages.slice(FIRST_SHOWN, -LAST_SHOWN);
  if (middle.length < 3) return messages.map(message);
  const errors = middle.filter(({ error }) => error).length;
  const warning = errors ? `, with ${count(errors, "tool error")}` : "";
  return [
    messages.slice(0, FIRST_SHOWN).map(message),
    fold(count(middle.length, "more message") + warning, () => middle.map(message)),
    messages.slice(-LAST_SHOWN).map(message),
  ];
}

function message({ role, name, thinking, content, calls = [], error }) {
  const kind = error ? "tool failure" : ["assistant", "tool"].includes(role) ? role : "";
  return said(
    kind,
    [role, name, error && "error"].filter(Boolean).join(" · "),
    thinking && h("div", { class: "text reasoning", title: "Reasoning" }, thinking),
    (content !== "" || !(thinking || calls.length)) && text(content),
    calls.map(([tool, given]) => h("div", { class: "text call" }, h("b", {}, tool), " ", given)),
  );
}

const said = (kind, label, ...content) =>
  h("div", { class: `said ${kind}` }, h("small", {}, label), content);

const text = (content) => h("div", { class: "text" }, content || null);

/** Its content is built when it is first opened, since an episode may have hundreds of turns. */
function fold(title, content) {
  const open = () => details.children.length > 1 || details.append(h("div", {}, content()));
  const details = h("details", { class: "fold", ontoggle: open }, h("summary", {}, title));
  return details;
}
