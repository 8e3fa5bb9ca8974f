// The tokens of replies: their colours, the keys that move among them, and their alternatives.
//
// A token here is `{text, draws}`. It has several draws if they make one character only together.
// A draw is `{name, logprob, top}`, and `top` lists the likeliest tokens as `[name, logprob]`.

import { barRow, byId, element, fillRow, harmless, percent, spelled } from "./drawing.js";

const output = byId("output");
const card = byId("alternatives-card");
const drawsOf = new WeakMap();
const graphemes = new Intl.Segmenter();
let chosen = null;

// Whether `text` goes on with the last character of `before`, as a skin tone or an accent does.
export function extendsCharacter(before, text) {
  return Boolean(before && text) && graphemes.segment(before + text).containing(before.length).index < before.length;
}

// The nodes of a token. A space before it stays uncoloured, so that a line can break there.
export function tokenNodes({ text, draws }) {
  const probability = Math.exp(draws.reduce((sum, draw) => sum + draw.logprob, 0));
  const shown = text ? harmless(text) : draws.at(-1).name;
  const gap = /^ \S/.test(shown) ? " " : "";
  const parts = shown.slice(gap.length).split(/(\n)/).map((part) => (part === "\n" ? element("span", "newline", part) : part));
  const token = element("span", `token ${band(probability)}`, ...parts.filter(Boolean));
  Object.assign(token, { role: "button", ariaPressed: "false", title: percent(probability), tabIndex: -1 });
  drawsOf.set(token, draws);
  return gap ? [gap, token] : [token];
}

// All the tokens of a view are one stop for Tab, and the arrow keys do the rest.
export function makeTabStop(token) {
  if (!token) return;
  for (const other of viewOf(token).querySelectorAll('.token[tabindex="0"]')) other.tabIndex = -1;
  token.tabIndex = 0;
}

export function closeAlternatives() {
  if (card.contains(document.activeElement)) chosen?.focus();
  chosen?.setAttribute("aria-pressed", "false");
  chosen = null;
  card.hidden = true;
}

const viewOf = (token) => token.closest('[role="group"]');

function band(probability) {
  if (probability >= 0.5) return "likely";
  if (probability >= 0.1) return "plausible";
  return probability >= 0.01 ? "unlikely" : "rare";
}

function moveTo(token, { choose }) {
  if (choose) {
    chosen?.setAttribute("aria-pressed", "false");
    chosen = token;
    token.ariaPressed = "true";
    byId("alternatives").replaceChildren(...drawsOf.get(token).map(table));
    card.hidden = false;
  }
  makeTabStop(token);
  token.focus({ preventScroll: true });
  token.scrollIntoView({ block: "nearest" }); // in a narrow window, the card takes room from the text
}

function table({ name, logprob, top }) {
  const isDrawn = ([other, value]) => other === name && value === logprob;
  const ranked = (top.some(isDrawn) ? top : [...top, [name, logprob]]).toSorted((one, other) => other[1] - one[1]);
  const rows = ranked.map((entry) => {
    const [other, value] = entry;
    const length = Math.exp(value - ranked[0][1]);
    return fillRow(barRow([""], 1), isDrawn(entry) ? "drawn" : "", spelled(other), [length], [percent(Math.exp(value))]);
  });
  const verdict = ` was drawn. The model gave it ${percent(Math.exp(logprob))}.`;
  return element("table", "bars", element("caption", "", spelled(name), verdict), ...rows);
}

output.addEventListener("click", ({ target }) => {
  const token = target.closest(".token"); // the mark of a line break is an element inside its token
  if (token) moveTo(token, { choose: true });
});
byId("close").addEventListener("click", closeAlternatives);

output.addEventListener("keydown", (event) => {
  const token = event.target;
  if (!drawsOf.has(token) || event.altKey || event.ctrlKey || event.metaKey) return;
  const all = [...viewOf(token).querySelectorAll(".token")];
  const at = all.indexOf(token);
  const place = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: all.length - 1, Enter: at, " ": at }[event.key];
  if (place === undefined) return;
  event.preventDefault();
  moveTo(all[place] ?? token, { choose: chosen !== null || event.key === "Enter" || event.key === " " });
});
