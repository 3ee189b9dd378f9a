// The view of one metric: its cells side by side, and each cell's runs as a plot.

import { address, addressOf } from "./address.js";
import { badge, byId, classOf, countOf, element, fill, folded, link, quiet, table } from "./dom.js";
import { data, jobsByName } from "./search.js";
import {
  chart,
  gridLines,
  horizontalLine,
  label,
  PLOT,
  rangeAround,
  rounded,
  svgElement,
  uprightLine,
  xOf,
  yOf,
} from "./svg.js";

const MAX_PLOTS = 12;

export const addressOfMetric = (metric) => address({ view: "metrics", metric: metric.title });
const minuteOf = (time) => new Date(time * 1000).toISOString().slice(0, 16).replace("T", " ");
const dayOf = (time) => minuteOf(time).slice(0, 10);
const isRedCell = (cell) => classOf(cell.verdict) === "bad";
const isRedMetric = (metric) => metric.cells.some(isRedCell);

function metricLinks(current) {
  function toLink(metric) {
    const href = addressOfMetric(metric);
    const node = isRedMetric(metric)
      ? badge("failed", metric.title, href)
      : link(href, metric.title);
    if (metric === current) node.ariaCurrent = "true";
    return node;
  }
  return element("p", { className: "words" }, data.metrics.map(toLink));
}

export function showMetricLinks() {
  if (data.metrics.length === 0) return;
  byId("to-metrics").hidden = false;
  fill("measured", metricLinks(null));
}

export function showMetric(title) {
  const named = data.metrics.find((metric) => metric.title === title);
  const metric = named ?? data.metrics.find(isRedMetric) ?? data.metrics[0];
  const origin = metric.test ? `${metric.test} in ${metric.suite}` : metric.suite;
  let about = `From ${origin}.`;
  if (metric.better) about += ` A ${metric.better} figure is better.`;
  const view = element(
    "div",
    {},
    element("h2", { tabIndex: -1 }, metric.title),
    metricLinks(metric),
    quiet(about, "p"),
    figureTable(metric),
    plotsOf(metric),
  );
  byId("metrics").replaceChildren(view);
}

function figureTable(metric) {
  const magnitudeOf = (cell) => Math.abs(cell.value ?? 0);
  const largest = Math.max(...metric.cells.map(magnitudeOf)) || 1;
  function toRow(cell) {
    const bar = element("span", { className: "bar" });
    bar.style.width = `${(100 * magnitudeOf(cell)) / largest}%`;
    const figure = element("div", { className: "figure" }, cell.figure, bar);
    const job = jobsByName.get(`${cell.cell}/${metric.suite}`);
    const test = job.testsById.get(cell.failure) ?? job.testsById.get(metric.test);
    const verdict = badge(cell.verdict, cell.verdict, addressOf(job, test));
    return [cell.cell, figure, cell.beside_best, verdict, cell.why, cell.hardware];
  }
  const header = ["Cell", "Figure", "Beside the best", "Verdict", "Why", "Hardware"];
  return table(header, metric.cells.map(toRow));
}

function plotsOf(metric) {
  const cells = metric.cells.filter((cell) => cell.trend);
  if (cells.length === 0)
    return quiet("With --history, each cell has a plot of its runs here.", "p");
  const redFirst = cells.toSorted((a, b) => Number(isRedCell(b)) - Number(isRedCell(a)));
  const toPlot = (cell) => plotOf(metric, cell, rangeOf(cell, cells));
  return folded(
    redFirst,
    (some) => element("div", { className: "plots" }, some.map(toPlot)),
    MAX_PLOTS,
  );
}

// Cells on the same hardware share a range, so that their plots compare by eye.
function rangeOf({ hardware }, cells) {
  const alike = cells.filter((cell) => cell.hardware === hardware);
  return rangeAround(alike.flatMap((cell) => [...cell.trend.values, cell.baseline ?? cell.value]));
}

// Return the changes of pins during a cell's runs, newest first. `index` is that of the next run.
function pinChangesOf(metric, cell) {
  const changes = [];
  for (const [key, text] of Object.entries(
    data.pin_changes[`${cell.cell}/${metric.suite}`] ?? {},
  )) {
    const time = Number(key);
    const index = cell.trend.times.findIndex((runTime) => runTime >= time);
    if (index > 0) changes.push({ time, text, index });
  }
  return changes.sort((a, b) => b.time - a.time);
}

function plotOf(metric, cell, range) {
  const changes = pinChangesOf(metric, cell);
  const caption = element(
    "figcaption",
    {},
    element("strong", {}, cell.cell),
    " ",
    quiet(metric.unit),
  );
  let legend = "A dot is a run.";
  if (cell.baseline !== null) legend += " The dashed line is the baseline.";
  if (changes.length > 0) legend += " An upright line is a change of pins:";
  const toLine = ({ time, text }) => element("small", {}, `${minuteOf(time)} ${text}`);
  return element(
    "figure",
    {},
    caption,
    drawPlot(metric, cell, range, changes),
    quiet(legend, "small"),
    folded(changes, (some) => some.map(toLine), 3),
  );
}

function drawPlot(metric, cell, range, changes) {
  const { times, values, red } = cell.trend;
  const xOfRun = (index) => xOf(index, times.length);

  function pinLine({ time, text, index }) {
    return uprightLine(xOfRun(index - 0.5), "pin", `${minuteOf(time)}: ${text}`);
  }
  function dot(value, index) {
    const look = red.includes(index) ? { class: "red", r: 4 } : { class: "run", r: 2.2 };
    const tooltip = svgElement(
      "title",
      {},
      `${minuteOf(times[index])}: ${rounded(value)} ${metric.unit}`,
    );
    return svgElement("circle", { ...look, cx: xOfRun(index), cy: yOf(value, range) }, tooltip);
  }

  const points = values.map((value, index) => `${xOfRun(index)},${yOf(value, range)}`).join(" ");
  const course = `from ${rounded(values[0])} to ${rounded(values.at(-1))}`;
  return chart(
    `${metric.title} in ${cell.cell}: ${countOf(values.length, "run")}, ${course}`,
    gridLines(range),
    label(dayOf(times[0]), PLOT.left, PLOT.height - 5, "start"),
    label(dayOf(times.at(-1)), PLOT.right, PLOT.height - 5, "end"),
    cell.baseline !== null && horizontalLine(yOf(cell.baseline, range), "level"),
    changes.map(pinLine),
    svgElement("polyline", { points }),
    values.map(dot),
  );
}
