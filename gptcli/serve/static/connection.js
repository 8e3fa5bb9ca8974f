// Whether the server is there, whether it wants a key, and which model it has now.

import { byId } from "./drawing.js";
import { ask, useKey } from "./server.js";

const EVERY_MS = 2000;
const PATIENCE_MS = 15000; // a server that is loading its model accepts connections, and answers none
const ABOUT_THE_KEY = "It is the one given as --api-key or GPTCLI_API_KEY. This page does not store it.";
let onChange;
let checks = 0;
let settled = 0;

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
    found = await (await ask("playground/settings", null, AbortSignal.any(signals))).json();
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
  const parts = [model, engine, `context\u00a0${context.toLocaleString("en")}`, constraint && `generate.${constraint} is set`];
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
