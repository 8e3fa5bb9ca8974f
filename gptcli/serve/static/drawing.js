// Elements for tokens and probabilities. Text only ever enters the page as a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

const ESCAPES = { " ": "␣", "\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t" };

// As `gptcli inspect` spells it. From \x80 on, that form is kept for bytes that are no whole character.
function escaped(character) {
  const code = character.codePointAt(0);
  const [letter, digits] = code < 0x80 ? ["x", 2] : code < 0x10000 ? ["u", 4] : ["U", 8];
  return ESCAPES[character] ?? `\\${letter}${code.toString(16).padStart(digits, "0")}`;
}

// Control characters and those that reorder text are spelled out. Lines and tabs keep their effect.
export function harmless(text) {
  return text.replace(/[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g, escaped);
}

// As in inspect/labels.py: joiners inside an emoji or a word, and the tags of a flag, are part of what is seen.
// A character that this browser does not know yet may be a new emoji, so that stays too.
const JOINING = /(?<=[^\0-\x7f])[\u200c\u200d](?=.)|(?<=\u{1f3f4})[\u{e0030}-\u{e007a}]{3,7}\u{e007f}/u;
const UNSEEN = /[\\\p{Cc}\p{Cf}\p{Cs}\p{Co}\p{Z}\p{Noncharacter_Code_Point}]|(?<![^ ])[\ufe00-\ufe0f]|[\u{e0000}-\u{e00ff}]/u;
const TO_SPELL = new RegExp(`(${JOINING.source})|${UNSEEN.source}`, "gsu");

// A token on its own, where nothing may be invisible.
export function spelled(token) {
  const text = token.match(/^bytes:((?:\\x\w\w)+)$/)?.[1] ?? token.replace(TO_SPELL, (found, joining) => joining ?? escaped(found));
  return Object.assign(element("code", "", text || "∅"), { title: text });
}

export function percent(probability) {
  return probability > 0 && probability < 0.0005 ? "<0.1%" : `${(100 * probability).toFixed(1)}%`;
}

export function barRow(bars, numbers) {
  const heading = Object.assign(element("th"), { scope: "row" });
  const drawn = element("td", "", ...bars.map((kind) => element("div", `bar ${kind}`)));
  return element("tr", "", heading, drawn, ...Array.from({ length: numbers }, () => element("td")));
}

export function fillRow(row, className, label, lengths, numbers) {
  row.className = className;
  row.cells[0].replaceChildren(label);
  lengths.forEach((length, index) => (row.cells[1].children[index].style.width = `${100 * length}%`));
  numbers.forEach((number, index) => (row.cells[2 + index].textContent = number));
  return row;
}
