// Calls to the gateway. All are under /ui, where the browser itself sends the admin key that it asked for.

const BASE = `${location.origin}${location.pathname}/`;
const TIMEOUT_MS = 30_000;
const LONGEST_RETRY_MS = 5000;
const REST = 4; // A pause is at least this many times as long as the call before it.

export class ApiError extends Error {
  /** `status` is 0 if there was no reply. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

async function call(path, options) {
  let response;
  try {
    response = await fetch(BASE + path, options);
  } catch {
    throw new ApiError("The gateway does not answer.");
  }
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new ApiError(body?.error?.message ?? `The reply was HTTP ${response.status}.`, response.status);
}

export async function get(name, query) {
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS) };
  return (await call(`api/${name}?${new URLSearchParams(query)}`, options)).json();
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
 * Shows what `load` gives, again and again until `show` or `fail` returns false. Returns a function that
 * stops it. One call is under way at a time, none in a hidden tab, and a slow or failing gateway gets fewer.
 */
export function poll({ every, load, show, fail }) {
  let stopped = false;
  (async () => {
    let failures = 0;
    for (await inView(); !stopped; await inView()) {
      const began = performance.now();
      const [data, error] = await load().then((value) => [value], (reason) => [null, reason]);
      if (stopped || (error ? fail(error) : show(data)) === false) return;
      failures = error ? failures + 1 : 0;
      const pause = error ? Math.min(every * failures, LONGEST_RETRY_MS) : REST * (performance.now() - began);
      await new Promise((resolve) => setTimeout(resolve, Math.max(pause, every)));
    }
  })();
  return () => {
    stopped = true;
  };
}

async function inView() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
