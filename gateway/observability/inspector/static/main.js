// Ties the panels together. The address's fragment names the request that is shown, and its query the model.
// A fragment of the form #key=KEY, or #key=KEY&id=ID, signs in first.

import { get, poll } from "./api.js";
import { chatWith } from "./chat.js";
import { badge, byId, say, update } from "./dom.js";
import { asOf, visible } from "./format.js";
import { forgetPipeline, showPipeline, showStagesUnknown } from "./pipeline.js";
import { firstListing, listRequestsOf, markChosen } from "./recent.js";
import { inspect } from "./request.js";
import { signIn } from "./signin.js";

const EVERY_MS = 1000;

const picker = byId("model");

let stop = () => {};
let shown = null;
let updated = null;

/** Without a name, or with one that has left the bus, the gateway answers for its own model. */
function watch(name) {
  stop();
  stop = poll({ every: EVERY_MS, load: () => get("pipeline", { model: shown ?? name }), show, fail });
}

function show(view) {
  const { model, models } = view;
  update(picker, models.map((name) => new Option(visible(name), name)));
  picker.value = model.name;
  picker.hidden = models.length < 2;
  say(byId("model-name"), picker.hidden && visible(model.name));
  if (model.name !== shown) {
    forgetPipeline();
    listRequestsOf(model.name);
  }
  shown = model.name;
  chatWith(model);
  if (!view.load) return showLink("The gateway cannot reach the broker.");
  updated = Date.now();
  showPipeline(view);
  showLink(null);
}

function fail(error) {
  showLink(error.message);
}

function showLink(trouble) {
  say(byId("trouble"), trouble && `${trouble} ${asOf(updated)}`);
  update(byId("link"), trouble ? badge("bad", "Disconnected") : badge("good", "Live"));
  byId("pipeline").classList.toggle("stale", Boolean(trouble));
  if (trouble) showStagesUnknown();
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // Typed by hand, with a bare "%".
  }
}

/** Browsers send a fragment to no server. It leaves the address at once, so that a copied link has no key. */
function takeKeyFromLink() {
  const [, key, id] = location.hash.match(/^#key=(.*?)(?:&id=(.*))?$/) ?? [];
  if (key === undefined) return;
  history.replaceState(null, "", location.pathname + location.search + (id ? `#${id}` : ""));
  signIn(decoded(key));
}

async function showChosen() {
  takeKeyFromLink();
  const fragment = location.hash;
  const id = decoded(fragment.slice(1));
  const firstAnswer = inspect(id);
  markChosen(id);
  // The page can scroll only once the request has filled it, and the panels above push it down as they fill.
  for (const filled of id ? [null, firstAnswer, firstListing] : []) {
    await filled;
    if (location.hash === fragment) bringIntoView(byId("request"));
  }
}

function bringIntoView(panel) {
  const { top } = panel.getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) panel.scrollIntoView();
}

picker.addEventListener("change", () => {
  history.replaceState(null, "", `?${new URLSearchParams({ model: picker.value })}${location.hash}`);
  shown = null;
  watch(picker.value);
});
byId("find").addEventListener("submit", (event) => {
  event.preventDefault();
  const fragment = `#${encodeURIComponent(byId("find-id").value.trim())}`;
  if (fragment === location.hash) showChosen();
  else location.hash = fragment;
});
addEventListener("click", ({ target }) => {
  if (target.closest("a")?.href === location.href) showChosen(); // Such a link changes no fragment.
});
addEventListener("hashchange", showChosen);
showChosen();
watch(new URLSearchParams(location.search).get("model") ?? "");
