// The request that the address names: its figures, its waterfall, its prompts and its output.

import { get, poll } from "./api.js";
import { badge, byId, el, facts, fill, linkTo, say, update } from "./dom.js";
import { OUTCOME_TONES, clock, count, duration, plural, title, visible } from "./format.js";
import { SampleView } from "./tokens.js";

const EVERY_MS = 1500;
const WAITS = ["dispatch", "queue"];
const INVITATION = "Choose a request to see where its time went, and each token that it produced.";

const [note, summary, prompts, samples] = ["request-note", "summary", "prompts", "samples"].map(byId);

let stop = () => {};
let views = [];

/** Follows the request with this id or label until it has ended. */
export function inspect(id) {
  stop();
  views = [];
  for (const part of [summary, prompts, samples, byId("request-state")]) fill(part);
  say(byId("request-id"), visible(id));
  say(note, id ? "Reading the logs…" : INVITATION);
  if (id) stop = poll({ every: EVERY_MS, load: () => get("request", { id }), show, fail });
}

function fail(error) {
  say(note, error.message);
  return error.status === 0 || error.status >= 500;
}

function show(request) {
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
  return facts([
    ["Received", clock(request.received)],
    ["Queue time", duration(request.queue_time)],
    ["First token", duration(request.time_to_first_token)],
    ["Latency", duration(request.latency)],
    ["Prompt tokens", request.prompt_tokens && count(request.prompt_tokens)],
    ["Thinking budget", budget == null ? null : budget < 0 ? "unlimited" : count(budget)],
    ["Seed", request.seed],
  ]);
}

function waterfall(slices) {
  const total = slices.at(-1).end || 1;
  const rows = slices.map(({ stage, start, end }) => {
    const [name, bar] = [el("th", title(stage)), el("span.bar")];
    name.scope = "row";
    bar.style.setProperty("--start", `${(100 * start) / total}%`);
    bar.style.setProperty("--width", `${(100 * (end - start)) / total}%`);
    const row = el("tr", name, el("td.track", el("div", bar)), el("td.took", duration(end - start)));
    row.classList.toggle("waiting", WAITS.includes(stage));
    row.title = `From ${duration(start)} to ${duration(end)}`;
    return row;
  });
  return el("section", el("h3", "Waterfall"), el("table.waterfall", el("tbody", rows)));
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
