// The settings. Those that the user has changed are kept, and the others follow the server's defaults.

import { byId } from "./drawing.js";
import { schema } from "./schema.js";
import { keep, recall } from "./storage.js";

const boxes = [...document.querySelectorAll('#settings input[type="number"]')];
const sliderOf = (box) => box.nextElementSibling;
let defaults = {};
let changed = recall("settings", {});

export function useDefaults(server) {
  defaults = server.defaults;
  byId("max_tokens").max = server.max_tokens;
  fill();
}

// What decides the next token's probabilities. Like `limits`, it throws if a setting is not valid.
export function sampler() {
  return { ...values("temperature", "top_k", "top_p", "min_p"), schema: schema() };
}

// A random seed is drawn here, so that the reply can show it. With no number of tokens, the server decides.
export function limits() {
  const { max_tokens, seed } = values("max_tokens", "seed");
  return { max_tokens: max_tokens ?? undefined, seed: seed ?? Math.floor(Math.random() * 1e6) };
}

export function useSeed(seed) {
  byId("seed").value = seed;
  byId("seed").dispatchEvent(new Event("input", { bubbles: true }));
}

function values(...ids) {
  return Object.fromEntries(
    ids.map((id) => {
      const box = byId(id);
      if (!box.validity.valid) throw new Error(`${box.labels[0].textContent}: ${box.validationMessage}`);
      return [id, box.value ? box.valueAsNumber : null];
    }),
  );
}

function fill() {
  for (const box of boxes) {
    box.value = changed[box.id] ?? defaults[box.id] ?? box.defaultValue;
    follow(box);
  }
}

// The box holds the exact value. Its slider can only come near.
function follow(box) {
  box.labels[0].classList.toggle("off", box.valueAsNumber === Number(box.dataset.off));
  const slider = sliderOf(box);
  if (slider && box.validity.valid) slider.value = slider.ariaValueText = box.value;
}

for (const box of boxes) {
  const remember = () => {
    changed[box.id] = box.value;
    keep("settings", changed);
    follow(box);
  };
  box.addEventListener("input", remember);
  sliderOf(box)?.addEventListener("input", ({ target }) => {
    box.value = target.value;
    remember();
  });
}

byId("reset").addEventListener("click", () => {
  changed = {};
  keep("settings", changed);
  fill();
  byId("settings").dispatchEvent(new Event("input", { bubbles: true }));
});

fill();
