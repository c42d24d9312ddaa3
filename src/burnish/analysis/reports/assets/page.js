// The report's controls. What they show is in the page already, as JSON.

import { empty, fill, h, option } from "./dom.js";
import { Episodes, Pager, card, labeled } from "./episodes.js";

const SAMPLES_PER_PAGE = 4;
const byId = (id) => document.getElementById(id);
const searchBox = () => h("input", { type: "search" });
const titles = (sets) => h("select", {}, sets.map(({ title }) => option(title)));

const textsIn = (value) =>
  typeof value === "object" ? Object.values(value ?? {}).flatMap(textsIn) : [String(value)];
const mentions = (value, box) =>
  !box.value || textsIn(value).some((part) => part.toLowerCase().includes(box.value.toLowerCase()));

function showMaps() {
  for (const map of document.querySelectorAll("[data-measure]")) {
    map.hidden = map.dataset.measure !== byId("measure").value;
  }
}

function sampleBrowser(sets) {
  const [choice, search, differing] = [titles(sets), searchBox(), h("input", { type: "checkbox" })];
  const [caption, list] = [h("p", { class: "lead" }), h("div", {})];
  const pager = new Pager(SAMPLES_PER_PAGE, show, list);

  function labelOf({ model: [name, detail, color] }) {
    const dot = h("i", { class: "dot" });
    dot.style.background = color;
    return h("b", { class: "who" }, dot, name, " ", h("small", {}, detail));
  }

  function show(offset) {
    const set = sets[choice.selectedIndex];
    const differ = (episodes) => new Set(episodes.map(({ reward }) => reward)).size > 1;
    const matching = set.cards
      .filter(({ episodes }) => !differing.checked || differ(episodes))
      .filter(({ episodes }) => mentions(episodes, search));
    const shown = matching.slice(offset, offset + SAMPLES_PER_PAGE).map(({ title, episodes }) =>
      card(title, episodes.map((episode) => ({ ...episode, label: labelOf(episode) }))),
    );
    fill(caption, set.caption);
    fill(list, shown.length ? shown : empty("No sample matches."));
    pager.draw(offset, matching.length);
  }

  show(0);
  const controls = h(
    "div",
    { class: "filters", oninput: () => show(0) },
    labeled("Samples of", choice),
    labeled("Find text", search),
    h("label", { class: "switch" }, differing, "Only where rewards differ"),
  );
  return [controls, caption, pager.element, list, pager.footer];
}

/** The same as `EpisodeIndex.find`, for episodes in the order of the run's file. */
function findIn(episodes, { order, outcome, reward: name, ...bounds }) {
  const rewardOf = (e) => (name ? e.rewards.find(([key]) => key === name)?.[1] : e.reward) ?? NaN;
  const within = (value, low, high) => (!low || value >= +low) && (!high || value <= +high);
  const matching = episodes
    .filter((e) => within(e.step, bounds.min_step, bounds.max_step))
    .filter((e) => within(rewardOf(e), bounds.min_reward, bounds.max_reward))
    .filter((e) => !outcome || (e.outcomes.length ? e.outcomes : ["none"]).includes(outcome));
  if (order !== "earliest") matching.sort((a, b) => b.step - a.step);
  const sign = { lowest: 1, highest: -1 }[order];
  const rank = (e) => (Number.isNaN(rewardOf(e)) ? Number.MAX_VALUE : sign * rewardOf(e));
  return sign ? matching.sort((a, b) => rank(a) - rank(b)) : matching;
}

function episodeBrowser(runs) {
  const [choice, search, caption] = [titles(runs), searchBox(), h("p", { class: "lead" })];

  function find(query) {
    const { episodes, ...run } = runs[choice.selectedIndex];
    fill(caption, run.caption);
    const matching = findIn(episodes, query).filter((episode) => mentions(episode, search));
    const page = matching.slice(query.offset, query.offset + query.limit);
    return { ...run, episodes: page, matching: matching.length, total: 0 };
  }

  const controls = [runs.length > 1 && labeled("Run", choice), labeled("Find text", search)];
  const viewer = new Episodes(find, controls);
  viewer.show(0);
  return [caption, viewer.element];
}

if (byId("measure")) {
  byId("measure").addEventListener("input", showMaps);
  showMaps();
}
for (const [name, browser] of [["samples", sampleBrowser], ["episodes", episodeBrowser]]) {
  const data = document.querySelector(`#${name} script`);
  data?.after(h("div", {}, browser(JSON.parse(data.textContent))));
}
