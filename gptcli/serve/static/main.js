// The controls, and what each of them sets going.

import { showCandidates } from "./candidates.js";
import * as chat from "./chat.js";
import * as classify from "./classify.js";
import { check, server, watch } from "./connection.js";
import * as continuation from "./continuation.js";
import { byId } from "./drawing.js";
import { toEnd } from "./output.js";
import { useDefaults } from "./settings.js";
import { keep, recall } from "./storage.js";
import { closeAlternatives } from "./tokens.js";

const MODES = { chat, continue: continuation, classify };
const prompt = byId("prompt");
const hasKeyboard = matchMedia("(pointer: fine)").matches;
// What the user has typed and chosen. Each mode has a draft of its own.
const page = recall("page", { wanted: "chat", canChat: false, drafts: {}, system: "" });
let mode = null; // the name of the one that is shown
let running = null;

function showMode() {
  const name = server?.columns ? "classify" : page.canChat ? page.wanted : "continue";
  byId("modes").hidden = !page.canChat;
  byId("only-mode").hidden = page.canChat;
  if (name === mode) return;
  if ([name, mode].includes("classify")) byId("candidates").replaceChildren(); // its rows have other cells
  mode = byId("work").dataset.shown = name;
  for (const radio of byId("modes").elements) radio.checked = radio.value === name;
  for (const part of document.querySelectorAll("[data-mode]")) part.hidden = part.dataset.mode !== name;
  // A message is written under its chat, and a prompt above its continuation. Tab goes the same way.
  const focused = document.activeElement;
  byId("output")[name === "chat" ? "after" : "before"](byId("run"));
  focused.focus();
  const { labels } = MODES[name];
  Object.assign(prompt, { value: page.drafts[name] ?? "", placeholder: labels.placeholder, ariaLabel: labels.prompt });
  byId("only-mode").textContent = labels.heading;
  byId("generate").textContent = labels.button;
  byId("next-title").textContent = labels.bars;
  closeAlternatives();
  showButtons();
  toEnd();
}

function showButtons() {
  const focused = document.activeElement;
  for (const id of ["generate", "modes"]) byId(id).disabled = Boolean(running);
  for (const id of ["retry", "edit", "clear"]) byId(id).disabled = Boolean(running) || !chat.replies().length;
  byId("stop").disabled = !running;
  // A disabled button would drop the keyboard's place. On a phone, the prompt would bring up the keys.
  const next = running ? byId("stop") : mode === "chat" && hasKeyboard ? prompt : byId("generate");
  if (focused.disabled) next.focus({ preventScroll: true });
}

const allReplies = () => [...chat.replies(), ...continuation.replies()];

// An error is about a request as it was made. Once the text, a setting or the server changes, it may not hold.
function clearErrors() {
  for (const reply of allReplies()) reply.showError(null);
}

function refresh() {
  page.drafts[mode] = prompt.value;
  page.system = byId("system").value;
  keep("page", page);
  const [asked, text] = [MODES[mode], prompt.value];
  showCandidates(server && { about: `${mode} ${text}`, ask: () => asked.candidates(text), draw: asked.draw });
}

async function run(write) {
  if (running) return;
  const writer = MODES[mode];
  running = new AbortController();
  closeAlternatives();
  clearErrors();
  showButtons();
  byId("work").scrollIntoView({ block: "nearest" });
  await check(running.signal); // so that the reply has the name and the defaults of the model that writes it
  if (writer === MODES[mode] && !running.signal.aborted) await write(running.signal);
  running = null;
  writer.save();
  showButtons();
  refresh();
  check();
}

function send() {
  const text = prompt.value;
  if (mode === "classify") return;
  if (mode === "continue") return run((signal) => continuation.send(text, signal));
  if (!text.trim()) return prompt.focus();
  run((signal) => {
    prompt.value = prompt.value.replace(text, ""); // more may have been typed since
    const written = chat.send(text, signal);
    refresh();
    return written;
  });
}

function changeChat(change) {
  closeAlternatives();
  change();
  chat.save();
  prompt.focus();
  showButtons();
  refresh();
}

for (const id of ["prompt", "system", "columns", "controls"]) {
  byId(id).addEventListener("input", () => {
    closeAlternatives();
    clearErrors();
    refresh();
  });
}

byId("modes").addEventListener("change", ({ target }) => {
  page.wanted = target.value;
  showMode();
  refresh();
});

byId("run").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => running?.abort());
byId("retry").addEventListener("click", () => run(chat.retry));
byId("clear").addEventListener("click", () => changeChat(chat.clear));
byId("edit").addEventListener("click", () => {
  changeChat(() => (prompt.value = [chat.takeBack(), prompt.value].filter(Boolean).join("\n")));
});

document.addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  if (event.key === "Escape") running ? running.abort() : closeAlternatives();
  const endsMessage = event.target === prompt && mode === "chat" && hasKeyboard && !event.shiftKey;
  const endsSetting = event.target.type === "number" && mode === "continue"; // a message may be half written
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey || endsMessage || endsSetting)) {
    event.preventDefault();
    send();
  }
});

addEventListener("pagehide", () => running && MODES[mode].save?.());

byId("system").value = page.system;
showMode();
if (hasKeyboard) prompt.focus();
watch(() => {
  if (server) {
    useDefaults(server);
    byId("system").placeholder = server.system ?? "The template's own, if any";
    if (!page.canChat && prompt.value) page.wanted = "continue"; // stay with the text that is being written
    page.canChat = server.chat && !server.columns;
    classify.useColumns(server.columns ?? []);
    showMode();
    if (hasKeyboard) byId("columns").querySelector("textarea")?.focus();
    clearErrors();
    for (const reply of allReplies()) reply.describe();
  }
  refresh();
});
