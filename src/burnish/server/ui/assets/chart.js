// One metric of each job against the step. The pointer or the arrow keys read off its values.

import { fill, h, svg } from "./dom.js";
import { number } from "./format.js";

const [WIDTH, HEIGHT] = [360, 180];
const [LEFT, RIGHT, TOP, BOTTOM] = [50, WIDTH - 14, 10, HEIGHT - 22];
const CHARACTER_WIDTH = 6.5;

export class Chart {
  #series = [];
  #steps = [];
  #chosen = null;
  #x = (step) => step;
  #readout = h("span", { class: "readout" });
  #cursor = svg("line", { class: "cursor", y1: TOP, y2: BOTTOM });

  constructor(name) {
    this.plot = svg("svg", {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      tabindex: 0,
      "aria-label": `${name} by step`,
      onpointermove: (event) => this.#point(event),
      onpointerleave: () => this.#choose(null),
      onkeydown: (event) => this.#press(event),
      onblur: () => this.#choose(null),
    });
    const caption = h("figcaption", {}, h("b", {}, name), this.#readout);
    this.element = h("figure", { class: "card" }, caption, this.plot);
  }

  draw(series) {
    const points = series.flatMap(({ train, heldOut }) => [...train, ...heldOut]);
    const values = points.flatMap(({ value, low, high }) => [value, low ?? value, high ?? value]);
    this.#series = series;
    this.#steps = [...new Set(points.map((point) => point.step))].sort((a, b) => a - b);
    const [levels, last] = [roundLevels(...extent(values), 4), Math.max(1, this.#steps.at(-1))];
    const marks = roundLevels(0, last, 5).filter((step) => Number.isInteger(step) && step <= last);
    const labels = labelsOf(levels);
    const left = Math.max(
      LEFT,
      8 + CHARACTER_WIDTH * Math.max(...labels.map((text) => text.length)),
    );
    const [x, y] = [scale(0, last, left, RIGHT), scale(levels[0], levels.at(-1), BOTTOM, TOP)];
    this.#x = x;
    fill(
      this.plot,
      levels.map((level, index) => [
        svg("line", { class: "grid", x1: left, x2: RIGHT, y1: y(level), y2: y(level) }),
        svg("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, labels[index]),
      ]),
      marks.map((step) =>
        svg("text", { x: x(step), y: HEIGHT - 6, "text-anchor": "middle" }, number(step)),
      ),
      this.#cursor,
      series.map(({ train, heldOut }, job) => {
        // Jobs are set slightly apart, so that no interval hides another.
        const apart = (step) => x(step) + 3 * (job - (series.length - 1) / 2);
        const intervals = heldOut.map((point) => interval(point, apart, y));
        const lines = [line("train", thinned(train), x, y), line("held-out", heldOut, apart, y)];
        return svg("g", { class: this.#colorOf(job) }, lines, intervals);
      }),
    );
    this.element.classList.toggle("overlaid", series.length > 1);
    this.#choose(this.#chosen);
    return this.element;
  }

  #point(event) {
    const box = this.plot.getBoundingClientRect();
    const place = ((event.clientX - box.left) / box.width) * WIDTH;
    const distance = (step) => Math.abs(this.#x(step) - place);
    this.#choose(this.#steps.reduce((a, b) => (distance(a) <= distance(b) ? a : b)));
  }

  #press(event) {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move) return;
    event.preventDefault();
    const step = this.#chosen ?? this.#steps.at(-1);
    this.#choose(this.#steps[this.#steps.indexOf(step) + move] ?? step);
  }

  #colorOf(job) {
    return this.#series.length > 1 && `job-${job}`;
  }

  /** With no step chosen, it shows the latest values, or the score of the step that was best. */
  #choose(step) {
    this.#chosen = step;
    const values = this.#series.map(({ train, heldOut, bestStep }, job) => {
      const at = (points, wanted) =>
        wanted === null ? points.at(-1) : points.find((point) => point.step === wanted);
      const [trained, scored] = [at(train, step), at(heldOut, step ?? bestStep ?? null)];
      const color = this.#colorOf(job) || "";
      return [
        trained && h("span", { class: `train ${color}` }, number(trained.value)),
        scored && h("span", { class: `held-out ${color}` }, `held-out ${number(scored.value)}`),
      ];
    });
    fill(this.#readout, step !== null && h("span", {}, `step ${number(step)}`), values);
    this.#cursor.setAttribute("visibility", step === null ? "hidden" : "visible");
    for (const end of ["x1", "x2"]) this.#cursor.setAttribute(end, this.#x(step ?? 0));
  }
}

const scale = (from, to, start, end) => (value) =>
  Number((start + ((value - from) / (to - from)) * (end - start)).toFixed(1));

const extent = (values) => [
  values.reduce((a, b) => Math.min(a, b)),
  values.reduce((a, b) => Math.max(a, b)),
];

/** About `count` round numbers, evenly spaced, that enclose the range. */
function roundLevels(low, high, count) {
  if (high - low <= 1e-6 * Math.abs(high)) {
    const margin = Math.abs(high) / 2 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * ([1, 2, 5].find((factor) => factor * power >= rough) ?? 10);
  const [first, last] = [Math.floor(low / gap), Math.ceil(high / gap)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

/** They have as many digits as it takes to tell them apart. */
function labelsOf(levels) {
  const [gap, largest] = [levels[1] - levels[0], Math.max(...levels.map(Math.abs))];
  const digits = Math.floor(Math.log10(largest)) - Math.floor(Math.log10(gap * 1.001)) + 1;
  return levels.map((level) =>
    digits > 3 ? String(Number(level.toPrecision(digits))) : number(level),
  );
}

/** Each pixel's lowest and highest point, so that a spike stays in sight. */
function thinned(points) {
  const size = Math.ceil(points.length / (RIGHT - LEFT));
  if (size <= 2) return points;
  const kept = [];
  for (let start = 0; start < points.length; start += size) {
    const byValue = points.slice(start, start + size).sort((a, b) => a.value - b.value);
    kept.push(...[byValue[0], byValue.at(-1)].sort((a, b) => a.step - b.step));
  }
  return kept;
}

/** The first point is given twice, so that it shows even when it is alone. */
function line(kind, points, x, y) {
  const places = [...points.slice(0, 1), ...points].map(({ step, value }) => [x(step), y(value)]);
  return svg("polyline", { class: kind, points: places.join(" ") });
}

const interval = ({ step, value, low, high }, x, y) =>
  svg(
    "g",
    { class: "held-out" },
    svg("line", { x1: x(step), x2: x(step), y1: y(low ?? value), y2: y(high ?? value) }),
    svg("circle", { cx: x(step), cy: y(value), r: 2.5 }),
  );
