const byId = (id) => document.getElementById(id);
const words = [...byId("words").children], count = words.length;
const thumbnails = [...document.querySelectorAll("#overview button")];
const hasNumbers = count <= 12;
let current, looking = count - 1, lookedAt = null;  // the chosen cell's row and column

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);  // a string stays text
  return made;
}

// Only the weights on and under the diagonal are stored, row after row.
function weightsOf(head) {
  const stored = unpack(head.weights);
  return (row, column) => (column > row ? 0 : stored[(row * (row + 1)) / 2 + column]);
}

// Later tokens, and those before a layer's sliding window.
const isMasked = (row, column) => column > row || row - column >= (heads[current.index].window ?? count);

// The root lets the small weights of a long row show.
const shade = (weight) => Math.sqrt(weight);

function buildMap(map) {
  const labels = () => words.map((word) => element("span", "token", word.textContent));
  const canvas = element("canvas", ""), numbers = element("div", "numbers"), cursor = element("div", "cursor");
  const cell = count <= 16 ? Math.min(48, Math.floor(280 / count)) : Math.max(14, Math.min(28, Math.floor(900 / count)));
  map.style.setProperty("--cell", `${cell}px`);
  canvas.style.width = canvas.style.height = `${cell * count}px`;
  numbers.style.gridTemplateColumns = `repeat(${count}, ${cell}px)`;
  const cells = element("div", "cells", canvas, numbers, cursor);
  map.append(element("div", "corner"), element("div", "across", ...labels()), element("div", "down", ...labels()), cells);
  const cellAt = ({ clientX, clientY }) => {
    const box = canvas.getBoundingClientRect();
    return [clientY - box.top, clientX - box.left].map((px) => within(Math.floor(px / cell), count));
  };
  cells.addEventListener("pointermove", (event) => event.pointerType === "mouse" && (cells.title = read(...cellAt(event))));
  cells.addEventListener("pointerleave", () => read(looking, lookedAt));
  cells.addEventListener("click", (event) => showCell(...cellAt(event)));
  onArrows(map, () => [looking, lookedAt], [count, count], (row, column) => {
    showCell(row, column);
    cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

const within = (place, size) => Math.max(0, Math.min(size - 1, place));

// A grid is one stop for Tab. The arrow keys move within it, and Home and End go to the ends of a row.
function onArrows(grid, place, [rows, columns], moveTo) {
  grid.addEventListener("keydown", (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], Home: [0, -columns], End: [0, columns] }[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const [row, column] = place();
    moveTo(within(row + step[0], rows), within(column + step[1], columns));
  });
}

function read(row, column) {
  const { layer, head } = heads[current.index];
  const result = isMasked(row, column) ? "masked" : `weight ${current.weight(row, column).toFixed(3)}`;
  const token = (place) => element("span", "token", words[place].textContent);
  const numbers = `score ${current.score(row, column).toFixed(2)}, ${result}`;
  byId("reading").replaceChildren(`Layer ${layer}, head ${head}: `, token(row), ` (${row}) → `, token(column), ` (${column}): ${numbers}`);
  return byId("reading").textContent;
}

function fillMap(id, colour, text) {
  paint(byId(id).querySelector("canvas"), count, count, colour);
  if (hasNumbers) {
    const texts = Array.from({ length: count * count }, (_, place) => text(Math.floor(place / count), place % count));
    byId(id).querySelector(".numbers").replaceChildren(...texts.map((each) => element("span", "", each)));
  }
}

function showHead(index) {
  const head = heads[index], scores = unpack(head.scores), largest = head.scores.unit * 32767;
  const score = (row, column) => scores[row * count + column], weight = weightsOf(head);
  const scoreText = (row, column) => score(row, column).toFixed(largest < 10 ? 1 : 0);
  current = { index, score, weight };
  byId("layer").value = head.layer;
  byId("head").value = head.head;
  thumbnails.forEach((button, each) => mark(button, each === index));
  fillMap("scores", (row, column) => score(row, column) / largest, scoreText);
  fillMap("masked", (row, column) => (isMasked(row, column) ? null : score(row, column) / largest), (row, column) => (isMasked(row, column) ? "−∞" : scoreText(row, column)));
  fillMap("weights", (row, column) => shade(weight(row, column)), (row, column) => (column > row ? "0" : weight(row, column).toFixed(2).replace(/^0/, "")));
  showCell(looking, lookedAt ?? heaviest(looking));
}

function mark(button, isChosen) {
  button.setAttribute("aria-pressed", isChosen);
  button.tabIndex = isChosen ? 0 : -1;
}

const heaviest = (row) => words.reduce((best, _, column) => (current.weight(row, column) > current.weight(row, best) ? column : best), 0);
const showWord = (row) => showCell(row, heaviest(row));

function showCell(row, chosenColumn) {
  [looking, lookedAt] = [row, chosenColumn];
  for (const { style } of document.querySelectorAll(".cursor")) style.translate = `${100 * lookedAt}% ${100 * row}%`;
  read(row, lookedAt);
  words.forEach((word, column) => {
    word.style.setProperty("--share", shade(current.weight(row, column)));
    word.title = isMasked(row, column) ? "masked" : `weight ${current.weight(row, column).toFixed(3)}`;
    word.classList.toggle("ahead", column > row);
    mark(word, column === row);
  });
}

function paintThumbnails() {
  // Each pixel takes the largest weight that it covers, so that a thin line survives.
  const side = Math.min(count, 64);
  heads.forEach((head, index) => {
    const weight = weightsOf(head), largest = new Float32Array(side * side);
    for (let row = 0; row < count; row++) {
      for (let column = 0; column <= row; column++) {
        const place = Math.floor((row * side) / count) * side + Math.floor((column * side) / count);
        largest[place] = Math.max(largest[place], weight(row, column));
      }
    }
    paint(thumbnails[index].firstElementChild, side, side, (row, column) => shade(largest[row * side + column]));
  });
}

document.querySelectorAll(".map").forEach(buildMap);
thumbnails.forEach((button, index) => button.addEventListener("click", () => {
  showHead(index);
  byId("detail").scrollIntoView({ block: "nearest" });
}));
words.forEach((word, row) => word.addEventListener("click", () => showWord(row)));
onArrows(byId("words"), () => [0, looking], [1, count], (_, row) => {
  showWord(row);
  words[row].focus();
});
const [layers, headsInLayer] = [byId("layer").length, byId("head").length];
onArrows(byId("overview"), () => [byId("layer").selectedIndex, byId("head").selectedIndex], [layers, headsInLayer], (layer, head) => {
  showHead(layer * headsInLayer + head);
  thumbnails[current.index].focus();
});
function followControls() {
  showHead(byId("layer").selectedIndex * headsInLayer + byId("head").selectedIndex);
  const step = byId("steps").querySelector(":checked").value;
  for (const map of document.querySelectorAll(".map")) map.parentElement.hidden = !byId("steps").hidden && map.id !== step;
}
byId("detail").addEventListener("change", followControls);
addEventListener("pageshow", followControls);  // after Back, the browser restores the controls, with no "change"
inEachTheme(() => {
  paintThumbnails();
  showHead(current?.index ?? 0);
});
