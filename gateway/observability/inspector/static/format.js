// Figures and names, as people read them.

const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]/g;

export const count = (value) => Math.round(value).toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const rate = (value) => (value > 0 && value < 10 ? value.toFixed(1) : count(value));
export const title = (name) => name[0].toUpperCase() + name.slice(1).replace(/[-_]/g, " ");
export const clock = (time) => new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" });

/** For a notice above stale data. `updated` is in milliseconds, or null if nothing was ever shown. */
export const asOf = (updated) => (updated ? `What is shown is from ${clock(updated / 1000)}.` : "");

export function duration(seconds) {
  if (seconds == null) return null;
  if (seconds < 0.00995) return `${(seconds * 1000).toFixed(1)} ms`;
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(seconds < 9.995 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  return `${Math.floor(whole / 60)} min ${whole % 60} s`;
}

/** Spells out control characters, which would be invisible or would turn the text around them. */
export function visible(text) {
  return text.replace(UNSEEN, (one) => `\\u${one.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

export const OUTCOME_TONES = { running: "busy", completed: "good", aborted: "warn", refused: "bad", failed: "bad" };

export const REASONING_ENDS = {
  natural: "ended by the model",
  budget: "ended by the budget",
  tool_call: "ended by a tool call",
  requested: "ended on request",
};
