// Shows the view that the address names. A view works until its signal is aborted.

import { offerToForgetKey } from "./api.js";
import { showChat } from "./chat.js";
import { showComparison } from "./compare.js";
import { showDatasets } from "./datasets.js";
import { fill, h, reporting } from "./dom.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { showForm } from "./submit.js";

const SECTIONS = { new: showForm, datasets: showDatasets, chat: showChat };
const main = document.querySelector("main");
let leaving = new AbortController();

function route(event) {
  leaving.abort();
  leaving = new AbortController();
  const [path, search] = location.hash.slice(1).split("?");
  const [, name, id] = path.split("/");
  const section = Object.hasOwn(SECTIONS, name) ? name : "jobs";
  const show = SECTIONS[section] ?? (name === "compare" ? showComparison : id ? showJob : showJobs);
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Burnish`;
  }
  const [failure, view] = [h("div", { role: "alert" }), h("div", {})];
  fill(main, failure, view);
  if (event) main.focus({ preventScroll: true });
  scrollTo(0, 0);
  const place = { id, query: new URLSearchParams(search), signal: leaving.signal };
  reporting(failure, () => show(view, place))();
}

addEventListener("hashchange", route);
offerToForgetKey();
route();
