// The mode that continues a text, through /v1/completions.

import { byId } from "./drawing.js";
import { toEnd } from "./output.js";
import { ALTERNATIVES, Reply } from "./reply.js";
import { ask } from "./server.js";
import { limits, sampler } from "./settings.js";
import { keep, recall } from "./storage.js";

let shown = []; // the last whole reply, and any that broke off since

export const labels = {
  heading: "Continue text",
  prompt: "Prompt",
  placeholder: "Write the start of a text.",
  button: "Generate",
  bars: "Next token",
};

export const replies = () => shown;
export const save = () => keep("continuations", shown.map((reply) => reply.record));

export function candidates(prompt) {
  return ask("playground/next", { prompt, ...sampler() });
}

// The earlier replies come back if the new one fails, or is stopped before its first token.
export async function send(prompt, signal) {
  const earlier = shown.filter((reply) => reply.isAnswer);
  const reply = new Reply({ prompt });
  show([reply]);
  const open = async () => {
    // Text that is held back for a stop string would part from its token.
    const request = { prompt, ...sampler(), ...limits(), logprobs: ALTERNATIVES, stop: [], stream: true };
    return { request, response: await ask("v1/completions", request, signal) };
  };
  const draws = []; // those that hold only part of a character wait for the one that ends it
  const read = ({ text, logprobs, finish_reason }) => {
    reply.record.text += text;
    logprobs?.tokens.forEach((name, at) => {
      draws.push({ name, logprob: logprobs.token_logprobs[at], top: Object.entries(logprobs.top_logprobs[at]) });
    });
    return draws.length && (text || finish_reason) ? [{ text, draws: draws.splice(0) }] : [];
  };
  const error = await reply.write(open, read, signal);
  if (!earlier.length || (!error && reply.isAnswer)) return;
  show(reply.isAnswer ? [...earlier, reply] : earlier);
  if (!reply.isAnswer) earlier.at(-1).restored(error);
  toEnd();
}

function show(replies) {
  shown = replies;
  byId("continuation").replaceChildren(...shown.map((reply) => reply.element));
  shown.at(-1)?.takeTabStop();
}

show(recall("continuations", []).map((record) => new Reply(record)));
