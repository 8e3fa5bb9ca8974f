// One reply: its tokens as they stream in, and a line that says how it ended.

import { server } from "./connection.js";
import { element, harmless } from "./drawing.js";
import { following, toEnd } from "./output.js";
import { events } from "./server.js";
import { useSeed } from "./settings.js";
import { extendsCharacter, makeTabStop, tokenNodes } from "./tokens.js";

export const ALTERNATIVES = 8;
// A browser lays a whole block out again when it grows, so a reply is written in blocks of about this many tokens.
const BLOCK = 64;

export class Reply {
  #text = element("div", "text");
  #status = element("span");
  #footer = element("p", "note ending", this.#status);
  #block = this.#text.appendChild(element("div"));
  #drawn = 0;
  #lastNodes = [];
  #frame = null;
  #error = null; // it is no part of the record, since it goes when its cause does

  // `record` is all that is kept of a reply. A new one may have a `prompt` to show before it.
  constructor(record = {}) {
    this.record = { text: "", tokens: [], count: 0, ending: "Stopped", ...record };
    this.element = element("div", "reply", this.#text, this.#footer);
    this.#text.dir = "auto";
    this.#status.role = "status";
    const { prompt, text, tokens } = this.record;
    if (prompt) this.#block.append(element("span", "prompt", harmless(prompt)));
    if (!tokens.length) this.#block.append(harmless(text)); // there was no room to keep its tokens
    for (const token of tokens) this.#block.append(...tokenNodes(token));
    this.describe();
  }

  // Whether the model wrote anything, if only its end token.
  get isAnswer() {
    return this.record.count > 0 || this.record.ending === "Ended";
  }

  // `open` gives `{request, response}`, or throws. `read` gives the tokens in a choice of a chunk.
  // The result is the message of the error, if the request failed.
  async write(open, read, signal) {
    const { record } = this;
    this.element.classList.add("writing");
    this.#status.textContent = "Writing…";
    toEnd();
    try {
      const { request, response } = await open();
      Object.assign(record, { model: server?.model, seed: request.seed, hasSchema: Boolean(request.schema) });
      for await (const { choices: [choice] } of events(response)) {
        for (const token of read(choice)) this.#add(token);
        if (choice.finish_reason) record.ending = choice.finish_reason === "length" ? "Reached the limit" : "Ended";
        this.#frame ??= requestAnimationFrame(() => following(() => this.#draw()));
      }
    } catch (error) {
      if (!signal.aborted) [record.ending, this.#error] = ["Broke off", error.message];
    }
    following(() => {
      this.#draw();
      this.element.classList.remove("writing");
      this.describe();
    });
    if (this.#error) toEnd();
    return this.#error;
  }

  // Shows a message under the reply, or removes the one that is there.
  showError(message) {
    if (message === this.#error) return;
    this.#error = message;
    this.describe();
    if (message) toEnd();
  }

  // Called when this reply is back in the place of one that was to replace it. `error` is that one's, if any.
  restored(error) {
    this.showError(error && `${error} The earlier reply is kept.`);
    this.takeTabStop();
  }

  // Called again when the server changes, since a reply names its model once that is not the one served.
  describe() {
    if (this.element.classList.contains("writing")) return;
    const { model, seed, count, ending, note, hasSchema } = this.record;
    const brokeOff = ending === "Broke off";
    const tokens = `${count.toLocaleString("en")} token${count === 1 ? "" : "s"}`;
    const progress = brokeOff && !count ? "No reply came." : `${ending} after ${tokens}.`;
    const author = model && server && model !== server.model && `Written by ${model}.`;
    const unfinished = hasSchema && count > 0 && ending !== "Ended" && "It is cut short, and may not fit the schema.";
    const said = this.#error ? [brokeOff && count && progress, this.#error] : [progress, unfinished, note, author];
    this.#status.textContent = said.filter(Boolean).join(" ");
    this.element.classList.toggle("failed", Boolean(this.#error));
    this.#text.hidden = brokeOff && !count;
    if (seed === undefined || this.#footer.childElementCount > 1) return;
    const reuse = element("button", "small seed", `Use seed ${seed}`);
    reuse.title = "This reply was drawn with this seed. Put it in the settings.";
    reuse.addEventListener("click", () => useSeed(seed));
    this.#footer.append(reuse);
  }

  takeTabStop() {
    makeTabStop(this.#text.querySelector(".token"));
  }

  // The parts of one character share an element, or the browser would draw an emoji as its several parts.
  #add({ text, draws }) {
    const { tokens } = this.record;
    const last = tokens.at(-1);
    this.record.count += draws.length;
    if (!extendsCharacter(last?.text, text)) return tokens.push({ text, draws });
    Object.assign(last, { text: last.text + text, draws: [...last.draws, ...draws] });
    if (this.#drawn < tokens.length) return;
    const nodes = tokenNodes(last);
    this.#lastNodes[0].before(...nodes);
    for (const node of this.#lastNodes) node.remove();
    this.#lastNodes = nodes;
    if (this.#drawn === 1) this.takeTabStop();
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const { tokens } = this.record;
    while (this.#drawn < tokens.length) {
      this.#lastNodes = tokenNodes(tokens[this.#drawn++]);
      this.#block.append(...this.#lastNodes);
      if (this.#drawn === 1) this.takeTabStop();
      if (this.#drawn % BLOCK === 0) this.#beginBlock();
    }
  }

  // The new block takes over the last line, so that the seam does not show.
  #beginBlock() {
    const lines = [...this.#block.children].slice(-BLOCK).map((token) => [token, [...token.getClientRects()]]);
    const beginsLine = ([, boxes], place) => place && boxes[0]?.top > lines[place - 1][1].at(-1)?.bottom - 4;
    const block = this.#text.appendChild(element("div"));
    const moved = [];
    for (let node = lines.findLast(beginsLine)?.[0]; node; node = node.nextSibling) moved.push(node);
    const focused = moved.find((node) => node === document.activeElement);
    block.append(...moved);
    focused?.focus({ preventScroll: true });
    this.#block = block;
  }
}
