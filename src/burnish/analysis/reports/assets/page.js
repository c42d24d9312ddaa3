// This only hides and shows what is on the page already. It never turns text into markup.
const PAGE_SIZE = 4;
const byId = (id) => document.getElementById(id);
let page = 0;

function showMaps() {
  for (const map of document.querySelectorAll("[data-measure]")) {
    map.hidden = map.dataset.measure !== byId("measure").value;
  }
}

function showSamples(wanted) {
  const sets = [...document.querySelectorAll(".set")];
  const chosen = sets[byId("set").selectedIndex];
  const query = byId("search").value.toLowerCase();
  const all = [...chosen.querySelectorAll("article")];
  const matching = all
    .filter((example) => !byId("differing").checked || "differs" in example.dataset)
    .filter((example) => example.textContent.toLowerCase().includes(query));
  page = wanted;
  const start = page * PAGE_SIZE;
  const shown = matching.slice(start, start + PAGE_SIZE);
  const end = start + shown.length;
  sets.forEach((set) => (set.hidden = set !== chosen));
  all.forEach((example) => (example.hidden = !shown.includes(example)));
  byId("place").textContent = end ? `${start + 1} to ${end} of ${matching.length}` : "None match";
  byId("back").disabled = page === 0;
  byId("on").disabled = end === matching.length;
}

if (byId("measure")) {
  byId("measure").addEventListener("input", showMaps);
  showMaps();
}
if (byId("set")) {
  for (const id of ["set", "search", "differing"]) {
    byId(id).addEventListener("input", () => showSamples(0));
  }
  byId("back").addEventListener("click", () => showSamples(page - 1));
  byId("on").addEventListener("click", () => showSamples(page + 1));
  showSamples(0);
}
