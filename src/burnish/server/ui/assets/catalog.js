// The models and the data that a job or a chat may name. A choice is a value and its label.

import { call, jobPath } from "./api.js";
import { titleOf } from "./format.js";

const LISTED_JOBS = 100;

/** The newest jobs that have a model, and the chosen one, however old it is. */
export async function finishedJobs(chosen, signal) {
  const { jobs } = await call(`api/v1/jobs?status=completed&limit=${LISTED_JOBS}`, { signal });
  const isMissing = chosen?.startsWith("job-") && !jobs.some((job) => job.id === chosen);
  return isMissing ? [...jobs, await call(jobPath(chosen), { signal })] : jobs;
}

/** Jobs that share a name are told apart by the start of their ids. */
export function labelsOf(jobs) {
  const titles = jobs.map(titleOf);
  const isShared = (title) => titles.indexOf(title) !== titles.lastIndexOf(title);
  return jobs.map(({ id }, n) =>
    isShared(titles[n]) ? `${titles[n]} (${id.slice(0, 8)})` : titles[n],
  );
}

export const jobChoices = (jobs) => labelsOf(jobs).map((label, n) => [jobs[n].id, label]);

/** A lone file is named itself, or else a name such as shop.test.csv would decide its use. */
export const sourceOf = ({ dataset, only_file: file }) => (file ? `${dataset}/${file}` : dataset);

export async function dataChoices(signal) {
  const [{ datasets: names }, { datasets }] = await Promise.all(
    ["registry", "datasets"].map((path) => call(`api/v1/${path}`, { signal })),
  );
  const sources = new Map(datasets.map((upload) => [upload.dataset, sourceOf(upload)]));
  return names.map((name) => [sources.get(name) ?? name, name]);
}
