// What all plots share: their size, their scales, and the marks of their axes.

// A plot's size, and the edges of the area inside its labels.
export const PLOT = { width: 420, height: 170, left: 58, right: 410, top: 14, bottom: 148 };

export const rounded = (value, digits = 4) => String(Number(value.toPrecision(digits)));

export function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

// `about` is what a screen reader says of it.
export function chart(about, ...children) {
  const viewBox = `0 0 ${PLOT.width} ${PLOT.height}`;
  return svgElement("svg", { viewBox, role: "img", "aria-label": about }, children);
}

// Return a range with a margin around the values.
export function rangeAround(values) {
  const low = Math.min(...values);
  const high = Math.max(...values);
  const margin = (high - low || Math.abs(high) || 1) / 10;
  // Values that are never negative get no negative axis.
  const floor = low >= 0 ? 0 : -Infinity;
  return { low: Math.max(floor, low - margin), high: high + margin };
}

// The points of a plot are equally far apart.
export function xOf(index, count) {
  const share = count > 1 ? index / (count - 1) : 0.5;
  return PLOT.left + (PLOT.right - PLOT.left) * share;
}

export function yOf(value, { low, high }) {
  return PLOT.top + ((PLOT.bottom - PLOT.top) * (high - value)) / (high - low);
}

export const label = (text, x, y, anchor) =>
  svgElement("text", { x, y, "text-anchor": anchor }, text);

export function horizontalLine(y, className) {
  return svgElement("line", { class: className, x1: PLOT.left, x2: PLOT.right, y1: y, y2: y });
}

export function uprightLine(x, className, tooltip) {
  const ends = { x1: x, x2: x, y1: PLOT.top, y2: PLOT.bottom };
  return svgElement("line", { class: className, ...ends }, svgElement("title", {}, tooltip));
}

export function gridLine(text, y) {
  return [horizontalLine(y, "rule"), label(text, PLOT.left - 5, y + 4, "end")];
}

export function gridLines(range) {
  const values = [range.low, (range.low + range.high) / 2, range.high];
  return values.map((value) => gridLine(axisText(value), yOf(value, range)));
}

// A longer text would not fit beside the plot.
function axisText(value) {
  const text = rounded(value);
  return text.length > 7 ? value.toExponential(1) : text;
}
