// The chat box: a client of the chat route, with the two ways to end a model's thinking.

import { events, post } from "./api.js";
import { byId, el, fill, linkTo, say } from "./dom.js";
import { REASONING_ENDS, plural, visible } from "./format.js";

const UNLIMITED = -1;
const BUDGETS = [0, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, UNLIMITED];
const FIRST_BUDGET = 256;
const NEAR_END_PX = 40;

const [turns, slider, message] = ["turns", "budget", "message"].map(byId);
const [sendButton, cancelButton, endButton] = ["send", "cancel", "end-thinking"].map(byId);

let model = null;
let history = [];
let reply = null;

/** One reply as it arrives, and its place in the conversation. */
class Reply {
  id = null;
  /** The answer as the model wrote it. The page shows it with its control characters spelled out. */
  content = "";
  thinking = false;
  endAsked = false;
  aborter = new AbortController();
  #reasoning = new Text();
  #content = new Text();
  #label = el("summary", "Thinking…");
  #thoughts = el("details.thoughts", this.#label, el("p.text", this.#reasoning));
  #foot = el("footer", "Waiting for the first token…");
  #ending = {};
  #usage = null;
  node = el("article.reply", this.#thoughts, el("p.text", this.#content), this.#foot);

  constructor() {
    Object.assign(this.#thoughts, { open: true, hidden: true });
    this.node.ariaBusy = "true";
  }

  take(chunk) {
    if (!this.id) fill(this.#foot, linkTo(chunk.id, "Inspect"));
    this.id = chunk.id;
    this.#usage = chunk.usage ?? this.#usage;
    for (const choice of chunk.choices) {
      const { reasoning, content } = choice.delta;
      if (reasoning) extend(this.#reasoning, reasoning);
      if (content) extend(this.#content, content);
      if (content) this.content += this.content ? content : content.trimStart();
      if (reasoning || content) this.thinking = !content;
      if (choice.finish_reason) this.#ending = choice;
    }
    this.#thoughts.hidden = !this.#reasoning.length;
    say(this.#label, this.thinking ? "Thinking…" : "Thinking");
  }

  warn(text) {
    this.#foot.before(el("p.notice.bad", visible(text)));
  }

  end() {
    const { finish_reason: finish, reasoning_end: end } = this.#ending;
    const thought = this.#usage?.completion_tokens_details?.reasoning_tokens;
    const about = ["Thinking", thought && plural(thought, "token"), REASONING_ENDS[end]];
    say(this.#label, about.filter(Boolean).join(" · "));
    const notes = [
      this.#usage && plural(this.#usage.completion_tokens, "token"),
      this.aborter.signal.aborted ? "cancelled" : finish && `finish: ${finish}`,
    ];
    fill(this.#foot, el("span", notes.filter(Boolean).join(" · ")), this.id && linkTo(this.id, "Inspect"));
    this.node.ariaBusy = "false";
  }
}

/** Models put blank lines after their markers. */
function extend(node, text) {
  node.appendData(visible(node.length ? text : text.trimStart()));
}

/** `next` is the gateway's description of a model. Another model starts another conversation. */
export function chatWith(next) {
  const changed = next.name !== model?.name;
  model = next;
  if (changed) clear();
  const noMarkers = "This model has no thinking markers, so there is no thinking to limit or stop.";
  say(byId("chat-note"), model.chats && !model.thinks && noMarkers);
  showControls();
}

function clear() {
  reply?.aborter.abort();
  reply = null;
  history = [];
  const invitation = "Send a message, and watch it pass through the pipeline.";
  fill(turns, el("p.empty", model?.chats === false ? "This model cannot chat: it generates no text." : invitation));
  showControls();
}

function showControls() {
  const budget = BUDGETS[slider.value];
  const words = model?.thinks === false ? "None" : budget === UNLIMITED ? "Unlimited" : plural(budget, "token");
  say(byId("budget-value"), words);
  slider.ariaValueText = words;
  byId("compose-fields").disabled = !model?.chats;
  slider.disabled = !model?.thinks;
  sendButton.disabled = reply !== null;
  cancelButton.disabled = reply === null;
  endButton.disabled = !reply?.thinking || reply.endAsked;
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function following(change) {
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < NEAR_END_PX;
  change();
  if (atEnd) turns.scrollTop = turns.scrollHeight;
}

async function send() {
  const asked = { role: "user", content: message.value };
  const body = {
    model: model.name,
    messages: [...history, asked],
    stream: true,
    stream_options: { include_usage: true },
    thinking_token_budget: model.thinks ? BUDGETS[slider.value] : null,
  };
  const own = (reply = new Reply());
  message.value = "";
  message.focus();
  turns.querySelector(".empty")?.remove();
  turns.append(el("p.asked.text", visible(asked.content)), own.node);
  turns.scrollTop = turns.scrollHeight;
  showControls();
  try {
    for await (const chunk of events(await post("v1/chat/completions", body, own.aborter.signal))) {
      following(() => own.take(chunk));
      showControls();
    }
  } catch (error) {
    if (!own.aborter.signal.aborted) following(() => own.warn(error.message));
  }
  if (own !== reply) return;
  following(() => own.end());
  if (own.content) history.push(asked, { role: "assistant", content: own.content });
  if (!own.id) message.value ||= asked.content;
  reply = null;
  showControls();
}

async function endThinking() {
  const own = reply;
  own.endAsked = true;
  message.focus();
  showControls();
  try {
    await post(`v1/streams/${encodeURIComponent(own.id)}/end_thinking`, {});
  } catch (error) {
    if (error.status !== 404) own.warn(error.message); // A 404 says that the reply has just ended.
    own.endAsked = false;
    showControls();
  }
}

slider.max = BUDGETS.length - 1;
slider.value = BUDGETS.indexOf(FIRST_BUDGET);
slider.addEventListener("input", showControls);
endButton.addEventListener("click", endThinking);
cancelButton.addEventListener("click", () => {
  reply.aborter.abort();
  message.focus();
});
byId("clear").addEventListener("click", clear);
byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!reply && message.value.trim()) send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("compose").requestSubmit();
});
showControls();
