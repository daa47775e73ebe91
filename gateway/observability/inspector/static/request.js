// The request that the address names: its figures, its waterfall, its prompts and its output.

import { get, poll } from "./api.js";
import { badge, byId, el, facts, fill, linkTo, say, update } from "./dom.js";
import { OUTCOME_TONES, asOf, clock, count, duration, plural, title, visible } from "./format.js";
import { SampleView, clearReadout } from "./tokens.js";

const EVERY_MS = 1500;
const SLOWEST_MS = 6000;
const WAITS = ["dispatch", "queue"];
const INVITATION = "Choose a request to see where its time went, and each token that it produced.";

const [note, summary, prompts, samples] = ["request-note", "summary", "prompts", "samples"].map(byId);

let stop = () => {};
let views = [];
let updated = null;
let noteAnswered = () => {};

/** Looks for the request with this id or label, and follows it to its end. Resolves at the first answer. */
export function inspect(id) {
  stop();
  clear();
  say(byId("request-id"), visible(id));
  say(note, id ? "Reading the logs…" : INVITATION);
  if (id) stop = poll({ every: EVERY_MS, slowest: SLOWEST_MS, load: () => get("request", { id }), show, fail });
  return new Promise((resolve) => (noteAnswered = resolve));
}

function clear() {
  views = [];
  updated = null;
  for (const part of [summary, prompts, samples, byId("request-state")]) fill(part);
  clearReadout();
  showStale(null);
}

function showStale(trouble) {
  say(byId("request-trouble"), trouble && `${trouble} ${asOf(updated)}`);
  byId("request-body").classList.toggle("stale", Boolean(trouble));
  if (trouble) update(byId("request-state"), badge("calm", "unknown"));
}

/** A request that is not found may have yet to arrive, or may have been erased since it was shown. */
function fail({ status, message }) {
  noteAnswered();
  if (status === 404) clear();
  if (updated) showStale(message);
  else say(note, status === 404 ? `${message} Still looking…` : message);
}

function show(request) {
  noteAnswered();
  updated = Date.now();
  showStale(null);
  say(note, null);
  say(byId("request-id"), request.id);
  update(byId("request-state"), badge(OUTCOME_TONES[request.state], request.state));
  update(summary, notices(request), figures(request), request.slices.length > 0 && waterfall(request.slices));
  update(prompts, request.prompts.map((turns, index) => prompt(numbered("Prompt", index, request.num_prompts), turns)));
  request.samples.forEach((sample, index) => {
    if (!views[index]) samples.append((views[index] = new SampleView(numbered("Output", index, request.num_samples))).node);
    views[index].show(sample);
  });
  return request.state === "running";
}

const numbered = (noun, index, total) => (total > 1 ? `${noun} ${index + 1} of ${total}` : noun);

function notices(request) {
  const others = request.namesakes.map(({ id, received }) => [" ", linkTo(id, clock(received))]).flat();
  return [
    request.failure && el("p.notice.bad", visible(request.failure)),
    others.length > 0 && el("p.notice.busy", "This is the latest request with that label. Earlier ones:", others),
    ...request.caveats.map((text) => el("p.notice.warn", text)),
  ];
}

function figures(request) {
  const budget = request.thinking_budget;
  const atLeast = request.slices.some(({ stage }) => stage === "queue_or_prefill") ? "≥ " : "";
  return facts([
    ["Received", clock(request.received)],
    ["Queue time", request.queue_time == null ? null : atLeast + duration(request.queue_time)],
    ["First token", duration(request.time_to_first_token)],
    ["Latency", duration(request.latency)],
    ["Prompt tokens", request.prompt_tokens && count(request.prompt_tokens)],
    ["Thinking budget", budget == null ? null : budget < 0 ? "unlimited" : count(budget)],
    ["Seed", request.seed],
  ]);
}

/** One row a stage. A stage that a takeover interrupted has several bars. */
function waterfall(slices) {
  const total = slices.at(-1).end || 1;
  const rows = [...new Set(slices.map(({ stage }) => stage))].map((stage) => {
    const own = slices.filter((slice) => slice.stage === stage);
    const took = own.reduce((sum, { start, end }) => sum + end - start, 0);
    const name = Object.assign(el("th", title(stage)), { scope: "row" });
    const track = el("td.track", el("div", own.map((slice) => bar(slice, total))));
    const row = el("tr", name, track, el("td.took", duration(took)));
    row.classList.toggle("waiting", WAITS.includes(stage));
    row.classList.toggle("takeover", stage === "takeover");
    row.title = own.map(({ start, end }) => `From ${duration(start)} to ${duration(end)}`).join("\n");
    return row;
  });
  return el("section", el("h3", "Waterfall"), el("table.waterfall", el("tbody", rows)));
}

function bar({ start, end }, total) {
  const node = el("span.bar");
  node.style.setProperty("--start", `${(100 * start) / total}%`);
  node.style.setProperty("--width", `${(100 * (end - start)) / total}%`);
  return node;
}

function prompt(heading, turns) {
  const rows = turns.map(({ role, text, left_out: leftOut }) => {
    const rest = leftOut > 0 && el("i.faint", ` … and ${plural(leftOut, "more character")}`);
    return el("div", el("dt", visible(role)), el("dd.text", visible(text), rest));
  });
  const list = el("dl.prompt", rows);
  list.tabIndex = 0;
  return el("section", el("h3", heading), list);
}
