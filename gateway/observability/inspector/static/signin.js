// The admin key, and the form that asks for it. The form appears when the gateway refuses a call.
//
// An accepted key is kept in this tab's session storage. A cookie would also go to the host's other ports.

import { byId, say } from "./dom.js";

const STORED = `tokenbus admin key ${location.pathname}`;
const WRONG = "That is not this server's admin key. An API key does not open the inspector.";
const CHANGED = "The admin key has changed since you signed in. Give the new one.";
const CLOSED = "The inspector is closed: the server has an API key and no admin key. Start it with --admin-key.";

const [form, field, problem, signOutButton] = ["sign-in", "key", "sign-in-problem", "sign-out"].map(byId);

let key = storage((store) => store.getItem(STORED)) ?? "";
let wasAccepted = key !== "";
/** From a refusal until the next key is given: the promise on which calls wait. */
let nextKey = null;

/** A browser may forbid storage. The key then lasts until the page is reloaded. */
function storage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

export function signIn(given) {
  key = given.replace(/\p{Cc}/gu, "").trim(); // No header can carry a control character.
  wasAccepted = false;
  say(problem, null);
  document.body.classList.remove("awaiting-key");
  nextKey?.resolve();
  nextKey = null;
}

/** The key for the next call, which is "" if none was asked for. It waits while the form does. */
export async function adminKey() {
  while (nextKey) await nextKey.promise;
  return key;
}

export function noteAccepted(sent) {
  if (nextKey || sent !== key) return;
  wasAccepted = true;
  if (key) storage((store) => store.setItem(STORED, key));
  showForm(false);
}

/** `closed` says that the server has no admin key to compare it with. */
export function noteRefused(sent, closed) {
  if (nextKey || sent !== key) return;
  say(problem, closed ? CLOSED : key && (wasAccepted ? CHANGED : WRONG));
  key = "";
  nextKey = {};
  nextKey.promise = new Promise((resolve) => (nextKey.resolve = resolve));
  storage((store) => store.removeItem(STORED));
  document.body.classList.add("awaiting-key");
  showForm(true);
  field.focus();
  field.select();
}

function showForm(shown) {
  form.hidden = !shown;
  signOutButton.hidden = !key;
  document.body.classList.toggle("signed-out", shown);
  if (!shown) field.value = "";
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  signIn(field.value);
});
signOutButton.addEventListener("click", () => {
  key = "";
  storage((store) => store.removeItem(STORED));
  location.reload(); // The page then forgets what it has shown, too.
});
