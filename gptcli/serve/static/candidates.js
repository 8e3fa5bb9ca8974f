// The bars of the next token, and the server's notes on the prompt. Every number in them is the server's.

import { barRow, byId, fillRow, percent, spelled } from "./drawing.js";
import { showSchemaProblem } from "./schema.js";

const NOTES_AFTER_MS = 600;
const rows = byId("candidates");
const summary = byId("summary");
let latest = null;
let asking = false;
let noting = null;

// A question is `{about, ask}` and perhaps its own `draw`, or null if there is no server to ask.
// One is under way at a time, and of those that come up meanwhile only the last is asked.
export async function showCandidates(question) {
  latest = question;
  if (!question) clear(null);
  if (asking) return;
  asking = true;
  rows.ariaBusy = "true";
  let asked = null;
  while (latest && latest !== asked) {
    asked = latest;
    try {
      const answer = await (await asked.ask()).json();
      // While a slider moves, the answers on the way are its animation. Another prompt's are of no use.
      if (latest?.about === asked.about) (asked.draw ?? draw)(answer);
    } catch (error) {
      if (latest === asked) clear(error);
    }
  }
  asking = false;
  rows.ariaBusy = "false";
}

function clear(error) {
  rows.replaceChildren();
  summary.textContent = error?.message ?? "";
  showSchemaProblem(error);
  showNotes([]);
}

// A prompt ends in a space after every word that is typed, so a note waits for a pause.
function showNotes(notes) {
  clearTimeout(noting);
  noting = setTimeout(() => (byId("notes").textContent = notes.join(" ")), notes.length ? NOTES_AFTER_MS : 0);
}

function draw({ candidates, rest, kept, vocabulary, entropy_bits, unfinished, notes }) {
  showNotes(notes);
  showSchemaProblem(null);
  const all = [...candidates, rest];
  const longest = Math.max(...all.flatMap(({ model, sampler }) => [model, sampler]));
  while (rows.children.length > all.length) rows.lastChild.remove();
  all.forEach((candidate, index) => {
    const { token, model, sampler } = candidate;
    fillRow(
      rows.children[index] ?? rows.appendChild(barRow(["own", ""], 2)), // kept, so that bars can glide
      candidate === rest ? "rest" : sampler ? "" : "cut",
      candidate === rest ? "all others" : spelled(token),
      [model / longest, sampler / longest],
      [percent(model), sampler ? percent(sampler) : "cut"],
    );
  });
  const counts = `${kept < vocabulary ? `${kept.toLocaleString("en")} of` : "all"} ${vocabulary.toLocaleString("en")}`;
  summary.textContent = `The sampler keeps ${counts} tokens. Entropy:\u00a0${entropy_bits.toFixed(2)}\u00a0bits.`;
  if (unfinished) summary.append(" The prompt's end, ", spelled(unfinished), ", is drawn again.");
}
