// The mode for a classifier: a box for each column that it reads, and its labels' probabilities as bars.

import { barRow, byId, element, fillRow, harmless, percent } from "./drawing.js";
import { ask } from "./server.js";
import { keep, recall } from "./storage.js";

const MOST_SHOWN = 10;
const boxes = () => [...byId("columns").querySelectorAll("textarea")];
const entries = () => boxes().map(({ name, value }) => [name, value]);

export const labels = { heading: "Classify", bars: "Labels" };

export function useColumns(names) {
  const typed = new Map(recall("row", []));
  const labelled = (name) => {
    const box = Object.assign(element("textarea"), { name, value: typed.get(name) ?? "", rows: 2, dir: "auto" });
    return element("label", "", element("span", "speaker", harmless(name)), box);
  };
  byId("columns").replaceChildren(...names.map(labelled));
}

export async function candidates() {
  keep("row", entries());
  if (entries().every(([, text]) => !text.trim())) throw new Error("Write a text, and its labels appear here.");
  try {
    return await ask("v1/classify", { input: Object.fromEntries(entries()) });
  } catch (error) {
    throw new Error(error.message.replace(/^input\[0\]: t/, "T"));
  }
}

export function draw({ data: [{ probabilities }] }) {
  const ranked = Object.entries(probabilities).sort(([, first], [, second]) => second - first);
  const row = (kind, label, share) => fillRow(barRow([""], 1), kind, label, [share], [percent(share)]);
  const named = (label) => Object.assign(element("span", "", harmless(label)), { title: label });
  const rows = ranked.slice(0, MOST_SHOWN).map(([label, share], at) => row(at ? "" : "drawn", named(label), share));
  const others = ranked.slice(MOST_SHOWN);
  if (others.length) rows.push(row("rest", "all others", others.reduce((sum, [, share]) => sum + share, 0)));
  byId("candidates").replaceChildren(...rows);
  byId("summary").textContent = `The classifier has ${ranked.length.toLocaleString("en")} labels.`;
}
