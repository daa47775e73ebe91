// The running and the latest requests. Rows are kept between polls, so that none loses the keyboard's focus.

import { get, poll } from "./api.js";
import { badge, byId, el, fill, linkTo, say, update } from "./dom.js";
import { OUTCOME_TONES, clock, duration, plural, visible } from "./format.js";

const EVERY_MS = 2000;

const [list, note] = ["requests", "recent-note"].map(byId);

let stop = () => {};
let rows = new Map();
let chosen = "";
let noteListed;

export const firstListing = new Promise((resolve) => (noteListed = resolve));

export function listRequestsOf(model) {
  stop();
  rows = new Map();
  fill(list);
  say(note, "Loading…");
  stop = poll({ every: EVERY_MS, slowest: 2 * EVERY_MS, load: () => get("requests", { model }), show, fail });
}

export function markChosen(id) {
  chosen = id;
  for (const [own, row] of rows) row.firstChild.ariaCurrent = own === id ? "true" : null;
}

function fail(error) {
  say(note, rows.size ? null : error.message);
  list.classList.add("stale");
}

function show({ requests }) {
  list.classList.remove("stale");
  say(note, requests.length ? null : "No requests yet. Send one from the chat box, or from any client.");
  const before = rows;
  rows = new Map(requests.map((request) => [request.id, before.get(request.id) ?? newRow(request.id)]));
  for (const [id, row] of before) if (!rows.has(id)) row.remove();
  requests.forEach((request, index) => {
    const row = rows.get(request.id);
    update(row.firstChild, cells(request));
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
  });
  markChosen(chosen);
  noteListed();
}

function newRow(id) {
  return el("li", Object.assign(linkTo(id), { className: "entry", title: id }));
}

function cells({ id, preview, state, received, completion_tokens: tokens, latency }) {
  const about = [tokens != null && plural(tokens, "token"), duration(latency)].filter(Boolean);
  return [
    preview ? el("span.preview", visible(preview)) : el("span.preview.id", id),
    el("time.faint", clock(received)),
    el("span.faint", about.join(" · ")),
    badge(OUTCOME_TONES[state], state),
  ];
}
