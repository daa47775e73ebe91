// The five stages in the order that a request meets them, and the verdict on which holds the others up.

import { badge, byId, el, facts, fill, update } from "./dom.js";
import { count, duration, rate, title } from "./format.js";

const ORDER = ["gateway", "tokenizer", "executor", "output-processor", "detokenizer"];
const SVG = "http://www.w3.org/2000/svg";
const POINTS = 60;

const [list, verdictLine] = ["stages", "verdict"].map(byId);

let cards = [];

class Card {
  #rates = [];
  #head = el("header");
  #rate = el("p.rate");
  #line = document.createElementNS(SVG, "polyline");
  #facts = el("div");

  constructor() {
    const chart = fill(document.createElementNS(SVG, "svg"), this.#line);
    chart.setAttribute("viewBox", `0 0 ${POINTS - 1} 1`);
    chart.setAttribute("preserveAspectRatio", "none");
    chart.ariaHidden = "true";
    this.node = el("li.stage", this.#head, el("div.flow", this.#rate, chart), this.#facts);
  }

  show(stage, view) {
    const { load } = view;
    const [tone, word] = conditionOf(stage, load.verdict);
    const [speed, unit] = stage.stage === "executor" ? [load.tokens_per_second, "tokens"] : [stage.rate, stage.unit];
    const measured = load.until > load.since; // A rate takes two looks.
    this.node.className = `stage ${tone}`;
    update(this.#head, el("h3", title(stage.stage)), badge(tone, word));
    update(this.#rate, el("b", measured ? rate(speed) : "–"), `${unit}/s`);
    update(this.#facts, facts([["Workers", workersOf(stage)], ...backlogOf(stage), extraOf(stage, view)]));
    if (measured) this.#plot(speed);
  }

  showUnknown() {
    this.node.className = "stage calm";
    this.#head.querySelector(".badge")?.replaceWith(badge("calm", "unknown"));
  }

  #plot(speed) {
    this.#rates = [...this.#rates, speed].slice(-POINTS);
    const [top, first] = [Math.max(...this.#rates) || 1, POINTS - this.#rates.length];
    this.#line.setAttribute("points", this.#rates.map((one, at) => `${first + at},${1 - one / top}`).join(" "));
  }
}

export function forgetPipeline() {
  cards = ORDER.map(() => new Card());
  fill(list);
  fill(verdictLine);
}

export function showPipeline(view) {
  const { stages, verdict } = view.load;
  ORDER.forEach((name, index) => cards[index].show(stages.find(({ stage }) => stage === name), view));
  if (!list.children.length) fill(list, cards.map((card) => card.node));
  update(verdictLine, verdict.text);
  verdictLine.classList.toggle("warn", verdict.stage !== null);
}

/** The last figures stay, but no stage is called up or down on the strength of them. */
export function showStagesUnknown() {
  for (const card of cards) card.showUnknown();
  fill(verdictLine);
}

function conditionOf(stage, verdict) {
  if (stage.state !== "up") return [["paused", "starting"].includes(stage.state) ? "warn" : "bad", stage.state];
  if (stage.stage === verdict.stage) return ["warn", "bottleneck"];
  return ["good", "up"];
}

function workersOf({ workers, pools }) {
  const members = Object.entries(pools).map(([pool, size]) => `${count(size)} ${pool}`);
  return count(workers) + (members.length ? ` (${members.join(", ")})` : "");
}

function backlogOf({ depth, oldest, lag, unit }) {
  const waiting = `${count(depth)} ${depth === 1 ? unit.slice(0, -1) : unit}`;
  return [
    ["Backlog", depth ? `${waiting} · ${duration(oldest)}` : "none"],
    ["Lag", lag < 0.001 ? "none" : duration(lag)],
  ];
}

function extraOf({ stage, lanes }, view) {
  const cache = view.kv_cache_usage === null ? "" : ` · KV cache ${Math.ceil(100 * view.kv_cache_usage)}%`;
  if (stage === "gateway") return ["Open requests", count(view.open_requests)];
  if (stage === "executor") return ["Running", count(view.running) + cache];
  return ["By partition", stage === "tokenizer" ? null : lanes.map(({ depth }) => count(depth)).join(" · ")];
}
