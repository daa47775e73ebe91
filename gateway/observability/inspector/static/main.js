// Ties the panels together. The address's fragment names the request that is shown, and its query the model.

import { get, poll } from "./api.js";
import { chatWith } from "./chat.js";
import { badge, byId, say, update } from "./dom.js";
import { forgetPipeline, showPipeline } from "./pipeline.js";
import { listRequestsOf, markChosen } from "./recent.js";
import { inspect } from "./request.js";

const EVERY_MS = 1000;

const picker = byId("model");

let stop = () => {};
let shown = null;

/** Without a name, or with one that has left the bus, the gateway answers for its own model. */
function watch(name) {
  stop();
  stop = poll({ every: EVERY_MS, load: () => get("pipeline", { model: shown ?? name }), show, fail });
}

function show(view) {
  const { model, models } = view;
  showLink(!view.load && "The gateway cannot reach the broker.");
  update(picker, models.map((name) => new Option(name, name)));
  picker.value = model.name;
  picker.hidden = models.length < 2;
  say(byId("model-name"), picker.hidden && model.name);
  if (model.name !== shown) {
    forgetPipeline();
    listRequestsOf(model.name);
  }
  shown = model.name;
  chatWith(model);
  if (view.load) showPipeline(view);
}

function fail(error) {
  const refused = error.status === 401;
  showLink(refused ? "The admin key is no longer accepted. Reload the page to give it again." : error.message);
  return !refused;
}

function showLink(trouble) {
  say(byId("trouble"), trouble && `${trouble} What is shown may be out of date.`);
  update(byId("link"), trouble ? badge("bad", "Disconnected") : badge("good", "Live"));
  document.body.classList.toggle("stale", Boolean(trouble));
}

function showChosen() {
  let id = location.hash.slice(1);
  try {
    id = decodeURIComponent(id);
  } catch {
    // Typed by hand, with a bare "%".
  }
  inspect(id);
  markChosen(id);
  if (id) byId("request-title").scrollIntoView({ block: "nearest" });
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
addEventListener("hashchange", showChosen);
showChosen();
watch(new URLSearchParams(location.search).get("model") ?? "");
