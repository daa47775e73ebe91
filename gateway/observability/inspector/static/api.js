// Calls to the gateway. All are under /ui, and carry the admin key.

import { adminKey, noteAccepted, noteRefused } from "./signin.js";

const BASE = `${location.origin}${location.pathname}/`;
const TIMEOUT_MS = 30_000;
const LONGEST_RETRY_MS = 5000;
const OVERDUE_MS = 2500; // An answer that is this much later than usual leaves stale data on the page.
const REST = 4; // A pause is this many times as long as the call before it, within a poll's bounds.
const KEY_REFUSALS = ["invalid_admin_key", "admin_key_not_set"];

export class ApiError extends Error {
  /** `status` is 0 if there was no reply. */
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.refusesKey = KEY_REFUSALS.includes(code);
  }
}

function noAnswer() {
  throw new ApiError("The gateway does not answer.");
}

/** The key goes in x-api-key, as UTF-8. That leaves Authorization to a proxy with a password of its own. */
async function call(path, options) {
  const key = await adminKey();
  const headers = { ...options.headers };
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(BASE + path, { ...options, headers }).catch(noAnswer);
  const reason = response.ok ? null : (await response.json().catch(() => null))?.error;
  const error = new ApiError(reason?.message ?? `The reply was HTTP ${response.status}.`, response.status, reason?.code);
  if (error.refusesKey) noteRefused(key, response.status === 403);
  if (!response.ok) throw error;
  noteAccepted(key);
  return response;
}

export async function get(name, query) {
  await adminKey(); // The time spent signing in does not count toward the time-out.
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS) };
  return (await call(`api/${name}?${new URLSearchParams(query)}`, options)).json().catch(noAnswer);
}

export function post(path, body, signal) {
  const headers = { "content-type": "application/json" };
  return call(path, { method: "POST", headers, body: JSON.stringify(body), signal });
}

/** The data of a streamed reply's events. A stream that fails, or ends early, throws. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection was lost before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new ApiError(data.error.message);
      yield data;
    }
  }
}

/**
 * Shows what `load` gives, again and again until `show` returns false. Returns a function that stops it.
 *
 * `fail` gets each error, and also one when an answer is overdue. One call is under way at a time, and none
 * in a hidden tab or without a key. A slow gateway gets longer pauses, up to `slowest`.
 */
export function poll({ every, slowest = every, load, show, fail }) {
  let stopped = false;
  let overdue;
  const stop = () => {
    stopped = true;
    clearTimeout(overdue);
  };
  const expectAnswer = () => {
    overdue = setTimeout(() => fail(new ApiError("An answer from the gateway is overdue.")), every + OVERDUE_MS);
  };
  (async () => {
    let failures = 0;
    expectAnswer();
    for (await inView(); !stopped; await inView()) {
      const began = performance.now();
      const [data, error] = await load().then((value) => [value], (reason) => [null, reason]);
      if (stopped) return;
      clearTimeout(overdue);
      if (error?.refusesKey) {
        await adminKey();
        if (!stopped) expectAnswer();
        continue;
      }
      if (error) fail(error);
      else if (show(data) === false) return;
      else expectAnswer();
      failures = error ? failures + 1 : 0;
      const rest = Math.min(REST * (performance.now() - began), slowest);
      const pause = error ? Math.min(every * failures, LONGEST_RETRY_MS) : Math.max(rest, every);
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  })();
  return stop;
}

async function inView() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
