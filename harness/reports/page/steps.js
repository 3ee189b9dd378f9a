// Training steps: the ranks or the cells of one test drawn together, and where they part.

import { address } from "./address.js";
import { badge, byId, element, fill, folded, link, quiet, shortList, table } from "./dom.js";
import { data, grouped } from "./search.js";
import {
  chart,
  gridLine,
  gridLines,
  label,
  PLOT,
  rangeAround,
  rounded,
  svgElement,
  uprightLine,
  xOf,
  yOf,
} from "./svg.js";

// In the order in which they follow a step's number.
const FIGURES = ["Gradient norm", "Weight norm", "Loss"];
const MAX_TICKS = 12;
const MAX_OPEN_PLOTS = 4;

const plotsByTest = grouped(data.plots, ({ suite, test }) => `${suite} ${test}`);

export const plotsFor = ({ suite, test }) => plotsByTest.get(`${suite} ${test}`);

function linksToTests() {
  function toEntry([{ suite, test, outcome }]) {
    const href = address({ view: "steps", suite, test });
    return [badge(outcome), " ", link(href, element("code", {}, test)), quiet(` in ${suite}`)];
  }
  return shortList([...plotsByTest.values()], toEntry);
}

export function showStepLinks() {
  if (data.plots.length === 0) return;
  byId("to-steps").hidden = false;
  fill("trained", linksToTests());
}

export function showSteps(query) {
  const plots = plotsFor(query) ?? plotsFor(data.plots[0]);
  const [{ suite, test }] = plots;
  const view = element(
    "div",
    {},
    element("h2", { tabIndex: -1 }, "Training steps of ", element("code", {}, test)),
    quiet(`In the suite ${suite}.`, "p"),
    drawAll(plots),
    plotsByTest.size > 1 && [element("h2", {}, "All tests that trained"), linksToTests()],
  );
  byId("steps").replaceChildren(view);
}

// Return the plots that explain a result: its own, or those of the test that it is a check of.
export function plotsOfTest(job, test) {
  const explains = (plot) => test.id === plot.test || test.id.startsWith(`${plot.test}::(`);
  const isOfJob = (plot) => plot.suite === job.suite && plot.cells.includes(job.cell);
  return drawAll(data.plots.filter((plot) => isOfJob(plot) && explains(plot)));
}

const drawAll = (plots) => folded(plots, (some) => some.map(drawSteps), MAX_OPEN_PLOTS);

function drawSteps({ title, outcome, remarks, lines }) {
  const all = lines.flatMap((line) => line.steps.map(([number]) => number));
  const numbers = [...new Set(all)].sort((a, b) => a - b);
  const figures = FIGURES.map((name, index) => ({ name, curves: curvesOf(lines, index + 1) }));
  const known = figures.filter(({ curves }) => curves.some((curve) => curve.size > 0));
  const panels = known.map((figure) => valuePanel(figure, lines, numbers));
  // Lines that differ in the fifth digit lie on top of each other. The loss is left out here, since
  // each rank has its own batch.
  const norms = known.filter(({ name }) => name !== "Loss");
  const differences = norms.map(relativeTo).find(({ curves }) => curves.some(hasADifference));
  if (differences && outcome === "differs") {
    panels.unshift(differencePanel(differences, lines, numbers));
  }
  return element(
    "div",
    { className: "steps" },
    element("h3", {}, badge(outcome), ` ${title}`),
    remarks.map((remark) => element("p", {}, remark)),
    element("p", { className: "words" }, lines.map(legendEntry)),
    element("div", { className: "plots" }, panels),
    figuresFold(known, lines, numbers),
  );
}

// Return a map for each line, from a step's number to one of its figures.
function curvesOf(lines, position) {
  return lines.map(({ steps }) => {
    const given = steps.filter((step) => step[position] !== null);
    return new Map(given.map((step) => [step[0], step[position]]));
  });
}

function relativeTo({ name, curves }) {
  const [first] = curves;
  function toDifferences(curve) {
    const differences = new Map();
    for (const [number, value] of curve) {
      const usual = first.get(number);
      if (usual) differences.set(number, Math.abs(value / usual - 1));
    }
    return differences;
  }
  return { name, curves: curves.map(toDifferences) };
}

const hasADifference = (curve) => [...curve.values()].some((value) => value > 0);
const valuesOf = (curves) => curves.flatMap((curve) => [...curve.values()]);

function legendEntry({ label: name, parted_at }, index) {
  const stroke = svgElement("polyline", { class: `line-${index}`, points: "2,5 34,5" });
  const sample = svgElement(
    "svg",
    { class: "sample", viewBox: "0 0 36 10", "aria-hidden": true },
    stroke,
  );
  const parting = parted_at !== null && element("strong", {}, `, parts at step ${parted_at}`);
  return element("span", {}, sample, name, parting);
}

function valuePanel({ name, curves }, lines, numbers) {
  const range = rangeAround(valuesOf(curves));
  const scale = { yOfValue: (value) => yOf(value, range), grid: gridLines(range) };
  return panel(name, curves, lines, numbers, scale);
}

// The scale is logarithmic, and its foot stands for no difference at all.
function differencePanel({ name, curves }, lines, numbers) {
  const powers = valuesOf(curves).filter(Boolean).map(Math.log10);
  const least = Math.floor(Math.min(...powers));
  const high = Math.ceil(Math.max(...powers));
  const range = { low: least - Math.max(1, (high - least) / 4), high };
  const yOfValue = (value) => yOf(value ? Math.log10(value) : range.low, range);
  const grid = [...new Set([least, high])].map((power) =>
    gridLine(`1e${power}`, yOf(power, range)),
  );
  grid.push(gridLine("0", PLOT.bottom));
  const title = `${name}, relative difference from ${lines[0].label}`;
  return panel(title, curves, lines, numbers, { yOfValue, grid });
}

function panel(title, curves, lines, numbers, { yOfValue, grid }) {
  const xOfStep = (number) => xOf(numbers.indexOf(number), numbers.length);

  function drawCurve(curve, index) {
    const look = { class: `line-${index}` };
    const points = [...curve].map(([number, value]) => `${xOfStep(number)},${yOfValue(value)}`);
    function dot([number, value]) {
      const tooltip = `${lines[index].label}, step ${number}: ${rounded(value, 7)}`;
      const place = { cx: xOfStep(number), cy: yOfValue(value), r: 2 };
      return svgElement("circle", { ...look, ...place }, svgElement("title", {}, tooltip));
    }
    return [svgElement("polyline", { ...look, points: points.join(" ") }), [...curve].map(dot)];
  }
  function tick(number, index) {
    const last = numbers.length - 1;
    if ((last - index) % Math.ceil(numbers.length / MAX_TICKS) !== 0) return null;
    const anchor = index === last && number > 99 ? "end" : "middle";
    return label(String(number), xOfStep(number), PLOT.height - 5, anchor);
  }

  const partings = numbers.filter((number) => lines.some((line) => line.parted_at === number));
  const toMark = (number) => uprightLine(xOfStep(number), "parting", `They part at step ${number}`);
  function nameMark(number) {
    const x = xOfStep(number);
    const anchor = x < PLOT.width / 2 ? "start" : "end";
    return label(`they part at step ${number}`, x, PLOT.top - 4, anchor);
  }
  let about = `${title}, from step ${numbers[0]} to ${numbers.at(-1)}`;
  if (partings.length > 0) about += `. The lines part at step ${partings[0]}`;
  const drawing = chart(
    about,
    grid,
    label("step", 5, PLOT.height - 5, "start"),
    numbers.map(tick),
    partings.map(toMark),
    partings.slice(0, 1).map(nameMark),
    curves.map(drawCurve),
  );
  return element("figure", {}, element("figcaption", {}, title), drawing);
}

// A tooltip needs a mouse, so the same figures are in tables, which are built when they are opened.
function figuresFold(figures, lines, numbers) {
  function toTable({ name, curves }) {
    const textOf = (value) => (value === undefined ? "" : rounded(value, 7));
    const toRow = (number) => [
      `Step ${number}`,
      ...curves.map((curve) => textOf(curve.get(number))),
    ];
    return table([name, ...lines.map((line) => line.label)], numbers.map(toRow));
  }
  const fold = element("details", {}, element("summary", {}, "The figures"));
  const unfold = () => fold.append(element("div", { className: "tables" }, figures.map(toTable)));
  fold.addEventListener("toggle", unfold, { once: true });
  return fold;
}
