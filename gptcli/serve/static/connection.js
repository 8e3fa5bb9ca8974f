// Whether the server is there, whether it wants a key, and which model it has now.

import { byId } from "./drawing.js";
import { ask, useKey, useModel } from "./server.js";
import { keep, recall } from "./storage.js";

const EVERY_MS = 2000;
const PATIENCE_MS = 15000; // a server that is loading its model accepts connections, and answers none
const ABOUT_THE_KEY = "It is the one given as --api-key or GPTCLI_API_KEY. This page does not store it.";
let onChange;
let checks = 0;
let settled = 0;
let chosen = recall("model", { name: null }).name;

export let server = null; // the answer of playground/settings, or null while there is none

// `listener` is called whenever the server goes, comes back, or turns out to be another.
export function watch(listener) {
  onChange = listener;
  const again = async () => {
    if (!document.hidden) await check();
    setTimeout(again, EVERY_MS);
  };
  again();
}

// A `signal` ends the wait, and then nothing is concluded.
export async function check(signal) {
  const number = ++checks;
  const signals = [AbortSignal.timeout(PATIENCE_MS), signal].filter(Boolean);
  let found = null;
  let failure = null;
  try {
    const get = async (path) => (await ask(path, null, AbortSignal.any(signals))).json();
    const name = offer((await get("v1/models")).data.map(({ id }) => id));
    found = await get(`playground/settings${name ? `?model=${encodeURIComponent(name)}` : ""}`);
  } catch (error) {
    failure = error;
  }
  if (signal?.aborted || number < settled) return; // a later check may have been answered already
  settled = number;
  show(found, failure);
  if (found?.instance === server?.instance) return;
  server = found;
  onChange();
}

// Shows a choice if there are several models, and gives the name of the chosen one.
function offer(names) {
  const menu = byId("models");
  menu.hidden = names.length < 2;
  if (JSON.stringify(names) !== JSON.stringify([...menu.options].map(({ value }) => value))) {
    menu.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  const name = menu.hidden ? undefined : menu.value;
  useModel(name);
  return name;
}

function show(found, failure) {
  const locked = failure?.status === 401;
  if (locked && byId("unlock").hidden) {
    byId("unlock").hidden = false;
    note(ABOUT_THE_KEY);
    byId("key").focus();
  } else if (found && !byId("unlock").hidden) {
    byId("unlock").hidden = true;
    byId("key").value = "";
    byId("prompt").focus();
  }
  const trouble = failure?.status ? failure.message : "The server does not answer.";
  say("problem", found || locked ? "" : `${trouble} This page carries on when it is back.`);
  say("model", found ? described(found) : "");
}

function described({ model, engine, context, constraint }) {
  const parts = [byId("models").hidden && model, engine, `context\u00a0${context.toLocaleString("en")}`, constraint && `generate.${constraint} is set`];
  return parts.filter(Boolean).join(" · ");
}

// The same text, written again, would be read aloud again.
function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function note(text, isAlarm = false) {
  byId("key-note").textContent = text;
  byId("key-note").classList.toggle("alarm", isAlarm);
}

byId("models").addEventListener("change", ({ target }) => {
  chosen = target.value;
  keep("model", { name: chosen });
  settled = checks + 1; // the checks under way are about the model before
  say("model", "Loading…");
  check();
});
byId("key").addEventListener("input", () => note(ABOUT_THE_KEY));
byId("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  if (/^[ -~]+$/.test(key)) useKey(key); // no other can be right, and a header could not hold it
  await check();
  if (server || byId("problem").textContent) return;
  note("That key is wrong.", true);
  byId("key").select();
});
