// One sample's output, token by token. The pointer or the arrow keys choose a token to read about.

import { byId, el, say } from "./dom.js";
import { REASONING_ENDS, count, duration, plural, visible } from "./format.js";

const KINDS = ["reasoning", "forced", "answer"];
const MARKERS = { start: "think", end: "/think", tool: "tool call" };
const HINT = "Point at a token, or focus the text and use the arrow keys.";
const AT_FIRST = 4000;

/** The line that describes the chosen token. It lies below the part that scrolls, and so covers no token. */
const readout = byId("readout");

export const clearReadout = () => say(readout, null);

export class SampleView {
  #tokens = [];
  #spans = [];
  #stopToken = null;
  #limit = AT_FIRST;
  #chosen = -1;
  #legend = el("p.legend");
  #text = el("div.tokens.text");
  #more = el("button");
  #ending = el("p.ending.faint");

  constructor(heading) {
    const header = el("header", el("h3", heading), this.#legend);
    this.node = el("section.sample", header, this.#ending, this.#text, this.#more);
    Object.assign(this.#text, { tabIndex: 0, role: "group", ariaLabel: `${heading}, token by token` });
    this.#text.addEventListener("pointerover", (event) => this.#choose(this.#spans.indexOf(event.target)));
    this.#text.addEventListener("keydown", (event) => this.#move(event));
    this.#more.addEventListener("click", () => {
      this.#limit *= 4;
      this.#draw();
    });
  }

  show(sample) {
    this.#tokens = sample.tokens;
    this.#stopToken = sample.finish?.reason === "stop" ? sample.tokens.at(-1) : null;
    const sizes = KINDS.map((kind) => [kind, sample.tokens.filter((token) => token.kind === kind).length]);
    this.#legend.replaceChildren(...sizes.map(([kind, size]) => el(`span.${kind}`, `${count(size)} ${kind}`)));
    say(this.#ending, endingOf(sample));
    this.#draw();
  }

  /** A token's text and kind may change while the next few arrive, so those drawn are checked again. */
  #draw() {
    const shown = this.#tokens.slice(0, this.#limit);
    shown.forEach((token, index) => {
      if (!this.#spans[index]) {
        if (index && token.attempt !== shown[index - 1].attempt) {
          this.#text.append(labelled(el("span.attempt"), "takeover"));
        }
        this.#text.append((this.#spans[index] = el("span")));
      }
      const [span, text] = [this.#spans[index], visible(token.text).replaceAll("\n", "↵\n")];
      if (span.textContent !== text) span.textContent = text;
      for (const kind of KINDS) span.classList.toggle(kind, kind === token.kind);
      const endsMarker = token.marker && shown[index + 1]?.marker !== token.marker;
      labelled(span, !text && (endsMarker ? MARKERS[token.marker] : token === this.#stopToken && "stop"));
    });
    this.#text.hidden = !shown.length;
    if (shown.length && readout.hidden) say(readout, HINT);
    const left = this.#tokens.length - shown.length;
    say(this.#more, left > 0 && `Show more of the ${plural(left, "token")} left`);
  }

  #move(event) {
    const steps = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };
    if (!(event.key in steps) || event.altKey) return;
    event.preventDefault();
    this.#choose(Math.min(Math.max(this.#chosen + steps[event.key], 0), this.#spans.length - 1));
    this.#spans[this.#chosen].scrollIntoView({ block: "nearest" });
  }

  #choose(index) {
    const token = this.#tokens[index];
    if (!token) return;
    document.querySelector(".tokens .chosen")?.classList.remove("chosen");
    this.#spans[(this.#chosen = index)].classList.add("chosen");
    const parts = [
      `Offset ${token.offset}`,
      token.kind + (token.marker ? `, ${token.marker} marker` : ""),
      `id ${token.id}`,
      token.text ? visible(JSON.stringify(token.text)) : "no text of its own",
      token.logprob != null && `logprob ${token.logprob.toFixed(3)}`,
      `at ${duration(token.after)}`,
    ];
    say(readout, parts.filter(Boolean).join(" · "));
  }
}

function labelled(span, label) {
  if (label) span.dataset.label = label;
  else delete span.dataset.label;
  return span;
}

function endingOf({ finish, attempts, tokens }) {
  const on = typeof finish?.matched === "number" ? "on token" : "on";
  const matched = finish?.matched == null ? "" : ` ${on} ${visible(JSON.stringify(finish.matched))}`;
  const parts = [
    finish ? `Finish: ${finish.reason}${matched}` : tokens.length ? "No finish yet" : "No output",
    finish?.failure && visible(finish.failure.message),
    finish?.reasoning_end && `thinking ${REASONING_ENDS[finish.reasoning_end]}`,
    attempts.length && `${plural(attempts.length, "attempt")}: ${attempts.map(describeAttempt).join(", ")}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

const describeAttempt = ({ executor, tokens }) => `${plural(tokens, "token")} from ${executor}`;
