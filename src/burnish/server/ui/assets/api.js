// Calls to the server. Paths are relative, so that the page works under a proxy's prefix.

const KEY = "burnish-api-key";
const POLL_MILLISECONDS = 1500;

class HttpError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const jobPath = (id) => `api/v1/jobs/${encodeURIComponent(id)}`;

export const isOver = (job) => ["completed", "failed", "cancelled"].includes(job.status);

/** A model that was trained to score pairs writes no text. */
export const canChat = (job, { methods }) =>
  methods[job.recipe.method.name]?.row_kind !== "scored_pairs";

export const call = async (path, options) => (await request(path, options)).json();

/** Return the response, once it is a success. A missing or wrong key is asked for. */
export async function request(path, { json, ...options } = {}) {
  const headers = { ...options.headers };
  if (json !== undefined) {
    options = { method: "POST", body: JSON.stringify(json), ...options };
    headers["Content-Type"] = "application/json";
  }
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    if (key) headers.Authorization = `Bearer ${key}`;
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(explain);
    if (response.ok) return response;
    if (response.status !== 401) throw new HttpError(response.status, await reasonIn(response));
    if (key === sessionStorage.getItem(KEY)) await askForKey(Boolean(key));
  }
}

function explain(error) {
  throw error.name === "AbortError" ? error : new HttpError(0, "The server cannot be reached.");
}

async function reasonIn(response) {
  const body = await response.json().catch(() => ({}));
  const reason = body.error?.message ?? body.detail;
  return typeof reason === "string" ? reason : `The server answered with ${response.status}.`;
}

let asking = null;

function askForKey(wasRefused) {
  const dialog = document.getElementById("key-dialog");
  asking ??= new Promise((resolve) => {
    const form = dialog.querySelector("form");
    document.getElementById("key-refused").hidden = !wasRefused;
    dialog.onclose = () => {
      const key = form.checkValidity() && form.elements.key.value.trim();
      if (key) sessionStorage.setItem(KEY, key);
      else sessionStorage.removeItem(KEY);
      form.reset();
      offerToForgetKey();
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

export function offerToForgetKey() {
  const button = document.getElementById("forget-key");
  button.hidden = !sessionStorage.getItem(KEY);
  button.onclick = () => {
    // The next user of this tab must not find a draft either, which is stored as the page goes.
    addEventListener("pagehide", () => sessionStorage.clear());
    location.reload();
  };
}

/** Repeat `refresh` while the tab is seen, until it returns true. It outlasts an outage. */
export async function poll(signal, refresh) {
  const offline = document.getElementById("offline");
  while (!signal.aborted) {
    try {
      const isDone = await refresh();
      offline.hidden = true;
      if (isDone) return;
    } catch (error) {
      if (!(error instanceof HttpError) || (error.status > 0 && error.status < 500)) throw error;
      offline.textContent = `${error.message} Trying again…`;
      offline.hidden = false;
    }
    do await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    while (document.hidden && !signal.aborted);
  }
}

/** Return what `work` does, trying again for as long as the server cannot be reached. */
export async function outlasting(signal, work) {
  let outcome;
  await poll(signal, async () => {
    await (outcome = work()).catch((error) => error.status === 0 && Promise.reject(error));
    return true;
  });
  signal.throwIfAborted();
  return outcome;
}

/** Yield the values of a response's server-sent events. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ;) {
    const { value, done } = await reader.read().catch(explain);
    if (done) throw new HttpError(0, "The connection ended before the reply did.");
    const blocks = (unread + value).split("\n\n");
    unread = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}
