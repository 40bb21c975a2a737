// Shows the values under the pointer, and hides a run when its box is cleared.
// Users' text only ever goes into textContent.
"use strict";

function element(name, className = "", text = "") {
  return Object.assign(document.createElement(name), { className, textContent: text });
}

const labels = document.querySelectorAll("#runs tbody label");
const hidden = new Set();
const cursor = element("div", "cursor");
const readout = element("div", "card readout");
const count = (step) => step.toLocaleString("en");
const value = (number) => (number === null ? "not finite" : String(number));

// A point is [step, value], or [first step, last step, mean, lowest, highest].
const middle = (point) => (point.length === 2 ? point[0] : (point[0] + point[1]) / 2);

function describe({ run, key, points }, step) {
  const distance = (point) => Math.abs(middle(point) - step);
  const point = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  const [first, last, mean, low, high] = point;
  const [shown, where] =
    point.length === 2
      ? [point[1], `step ${count(first)}`]
      : [mean, `${value(low)} to ${value(high)} in steps ${count(first)}–${count(last)}`];
  const line = element("div");
  line.append(
    labels[run].querySelector(".swatch").cloneNode(),
    element("span", "", labels.length > 1 ? `${labels[run].textContent} · ${key}` : key),
    element("b", "", value(shown)),
    element("small", "", where),
  );
  return line;
}

for (const figure of document.querySelectorAll("figure")) {
  const { span, steps, series } = JSON.parse(figure.dataset.readout);
  const plot = figure.querySelector(".plot");
  plot.addEventListener("pointermove", (event) => {
    const box = plot.getBoundingClientRect();
    const at = Math.min(span[1], Math.max(span[0], (event.clientX - box.left) / box.width));
    const step = ((at - span[0]) / (span[1] - span[0])) * steps;
    const lines = series.filter(({ run }) => !hidden.has(run)).map((one) => describe(one, step));
    if (!lines.length) return;
    cursor.style.left = `${100 * at}%`;
    plot.append(cursor);
    readout.replaceChildren(...lines);
    // At the left edge first, so that it is measured without being squeezed by the right one.
    readout.style.left = "0";
    document.body.append(readout);
    const inside = (wanted, room) => `${Math.max(8, Math.min(wanted, room - 24))}px`;
    readout.style.left = inside(event.clientX + 14, innerWidth - readout.offsetWidth);
    readout.style.top = inside(event.clientY + 18, innerHeight - readout.offsetHeight);
  });
  plot.addEventListener("pointerleave", () => {
    cursor.remove();
    readout.remove();
  });
}

for (const box of document.querySelectorAll("input[data-run]")) {
  box.addEventListener("change", () => {
    const run = Number(box.dataset.run);
    hidden[box.checked ? "delete" : "add"](run);
    for (const part of document.querySelectorAll(`.run-${run}`)) {
      part.classList.toggle("off", !box.checked);
    }
  });
}
