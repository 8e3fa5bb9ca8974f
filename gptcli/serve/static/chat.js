// The mode that holds a conversation, through /v1/chat/completions.

import { server } from "./connection.js";
import { byId, element, harmless } from "./drawing.js";
import { ALTERNATIVES, Reply } from "./reply.js";
import { ask } from "./server.js";
import { limits, sampler } from "./settings.js";
import { keep, recall } from "./storage.js";

const turns = []; // each is `{message, reply, element}`

export const labels = {
  prompt: "Message",
  placeholder: "Write a message.",
  button: "Send",
  bars: "First token of the answer",
};

export const replies = () => turns.map((turn) => turn.reply);

export function save() {
  keep("chat", turns.map(({ message, reply }) => ({ message, record: reply.record })));
}

export async function candidates(message) {
  const settings = sampler();
  const askFor = async () => (await askWithHistory("playground/next", turns, message, settings)).response;
  if (message.trim()) return askFor();
  if (settings.schema) await askFor(); // so that a schema is judged while it is written
  throw new Error("Write a message to see how its answer may begin.");
}

// The earlier answer comes back if the new one fails, or is stopped before its first token.
export async function retry(signal) {
  const { reply: earlier } = turns.at(-1);
  const error = await send(takeBack(), signal, earlier.record);
  if (!earlier.isAnswer || (!error && turns.at(-1).reply.isAnswer)) return;
  add(takeBack(), earlier).reply.restored(error);
}

// `replaced` is the record of the answer that this one is to replace.
export function send(message, signal, replaced) {
  const earlier = [...turns];
  const { reply } = add(message, new Reply());
  const { record } = reply;
  const open = async () => {
    const request = { ...sampler(), ...limits(), logprobs: true, top_logprobs: ALTERNATIVES, stream: true };
    const { response, forgotten } = await askWithHistory("v1/chat/completions", earlier, message, request, signal);
    const oldest = forgotten === 1 ? "the oldest turn is" : `the ${forgotten} oldest turns are`;
    const notes = [
      forgotten && `The context is full, so ${oldest} forgotten.`,
      replaced?.count && whyTheSame(request, replaced),
    ];
    Object.assign(record, { forgotten, note: notes.filter(Boolean).join(" ") });
    return { request, response };
  };
  // The tokens are shown as they were written. The deltas, which set reasoning apart, are what is sent back.
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const draws = [];
  function* read({ delta, logprobs, finish_reason }) {
    record.text += delta.content ?? "";
    if (delta.reasoning_content) record.reasoning = (record.reasoning ?? "") + delta.reasoning_content;
    for (const { token, logprob, bytes, top_logprobs } of logprobs?.content ?? []) {
      draws.push({ name: token, logprob, top: top_logprobs.map((other) => [other.token, other.logprob]) });
      const text = bytes ? decoder.decode(Uint8Array.from(bytes), { stream: true }) : decoder.decode() + token;
      if (text) yield { text, draws: draws.splice(0) };
    }
    if (finish_reason && draws.length) yield { text: decoder.decode(), draws: draws.splice(0) };
  }
  return reply.write(open, read, signal);
}

// Removes the last turn, and gives its message.
export function takeBack() {
  const { message, element } = turns.pop();
  element.remove();
  turns.at(-1)?.element.classList.remove("unanswered");
  turns.at(-1)?.reply.takeTabStop();
  return message;
}

export function clear() {
  turns.length = 0;
  byId("turns").replaceChildren();
}

function whyTheSame({ temperature, seed }, replaced) {
  if (!temperature) return "At temperature 0, the same conversation always gets the same answer.";
  return seed === replaced.seed && "The seed is the same as before. Clear it for a new draw.";
}

// As in `gptcli chat`, the oldest turns are left out when the context is full.
async function askWithHistory(path, earlier, message, settings, signal) {
  const answered = earlier.filter(({ reply }) => reply.isAnswer);
  const system = byId("system").value;
  const last = answered.at(-1)?.reply.record;
  for (let forgotten = last && last.model === server?.model ? last.forgotten : 0; ; forgotten++) {
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...answered.slice(forgotten).flatMap(({ message, reply: { record } }) => [
        { role: "user", content: message },
        { role: "assistant", content: record.text, reasoning_content: record.reasoning },
      ]),
      { role: "user", content: message },
    ];
    try {
      return { response: await ask(path, { messages, ...settings }, signal), forgotten };
    } catch (error) {
      if (error.code !== "context_length_exceeded" || forgotten >= answered.length) throw error;
    }
  }
}

function add(message, reply) {
  const before = turns.at(-1);
  before?.element.classList.toggle("unanswered", !before.reply.isAnswer);
  const said = Object.assign(element("div", "message", harmless(message)), { dir: "auto" });
  const parts = [element("h3", "unseen", "You"), said, element("h3", "unseen", "The model"), reply.element];
  const aside = element("p", "note left-out", "This turn has no answer, so the model does not see it.");
  turns.push({ message, reply, element: byId("turns").appendChild(element("article", "turn", ...parts, aside)) });
  return turns.at(-1);
}

for (const { message, record } of recall("chat", [])) add(message, new Reply(record));
turns.at(-1)?.reply.takeTabStop();
