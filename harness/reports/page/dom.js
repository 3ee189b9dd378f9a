// Building blocks. Every text goes in as a text node, so nothing in the results can be markup.

const MAX_LISTED = 8;
const MAX_UNFOLDED = 200;

// The states that have each colour. A sign and a word always go with the colour.
const GOOD = ["passed", "works", "ok", "agrees", "met", "PASSED"];
const BAD = [
  "failed",
  "error",
  "infrastructure",
  "unfinished",
  "fails",
  "differs",
  "broken",
  "FAILED",
  "ERROR",
  "REFUSED",
  "regressed",
  "drifted",
  "out of bounds",
  "invalid",
  "missing",
];
const WARN = [
  "known",
  "flaky",
  "stopped",
  "suspect",
  "not-run",
  "not run",
  "not compared",
  "waived",
  "open",
  "PARTIAL",
  "INTERRUPTED",
  "NOTHING RAN",
];
const SIGNS = { good: "✓", bad: "✗", warn: "!" };

// Return the CSS class of a status, a verdict or an outcome.
export function classOf(state) {
  if (GOOD.includes(state)) return "good";
  if (BAD.includes(state)) return "bad";
  if (WARN.includes(state)) return "warn";
  return "";
}

export const signOf = (state) => SIGNS[classOf(state)] ?? "–";
export const byId = (id) => document.getElementById(id);

// Children may be nested arrays. Those that are false, null or empty are left out, so a caller
// writes an optional child as `condition && child`.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  const present = children.flat(Infinity).filter((child) => child || child === 0);
  node.append(...present);
  return node;
}

export function badge(state, text = state, href = null) {
  const className = `badge ${classOf(state)}`;
  const label = `${signOf(state)} ${text}`;
  if (href) return element("a", { className, href }, label);
  return element("span", { className }, label);
}

export const link = (href, ...children) => element("a", { href }, children);
export const quiet = (text, tag = "span") => element(tag, { className: "quiet" }, text);
export const firstLine = (text) => (text ?? "").trim().split("\n", 1)[0].slice(0, 400);

export function countOf(number, noun) {
  const plural = number === 1 ? "" : "s";
  return `${number.toLocaleString("en")} ${noun}${plural}`;
}

export function seconds(value = 0) {
  const shown = value < 10 ? value.toFixed(2) : Math.round(value);
  return `${shown} s`;
}

export function fileLink(path, text) {
  if (!path) return text;
  const escaped = path.split("/").map(encodeURIComponent).join("/");
  return link(`./${escaped}`, text);
}

// A box that scrolls has to take the focus, or a keyboard cannot scroll it.
export const preformatted = (text) => element("pre", { tabIndex: 0 }, text);

// A long name may then break after each underscore, dot or slash.
const breakable = (text) => text.split(/(?<=[_./])/).map((part) => [part, element("wbr")]);

export function table(header, rows) {
  function toCell(content, index) {
    const node =
      index === 0 ? element("th", { scope: "row" }, content) : element("td", {}, content);
    node.dataset.column = header[index];
    return node;
  }
  const headings = header.map((text) => element("th", { scope: "col" }, breakable(text)));
  const head = element("thead", {}, element("tr", {}, headings));
  const bodyRows = rows.map((row) => element("tr", {}, row.map(toCell)));
  return element("table", {}, head, element("tbody", {}, bodyRows));
}

// In a table that is too wide, each row becomes a block, with each value beside its column's name.
// So no column is ever out of sight.
export function fitTables() {
  for (const node of document.querySelectorAll("table")) {
    if (!node.checkVisibility()) continue;
    node.classList.remove("stacked");
    const isTooWide = node.getBoundingClientRect().right > rightEdgeOf(node.parentElement) + 1;
    node.classList.toggle("stacked", isTooWide);
  }
}

function rightEdgeOf(node) {
  const padding = Number.parseFloat(getComputedStyle(node).paddingRight);
  return node.getBoundingClientRect().right - padding;
}

// Build the first few items, and fold the rest. Those are built only when the fold is opened.
export function folded(items, build, shown = MAX_LISTED) {
  const first = build(items.slice(0, shown));
  const rest = items.slice(shown);
  if (rest.length === 0) return [first];
  const fold = element("details", {}, element("summary", {}, `${rest.length} more`));
  const unfold = () => fold.append(element("div", {}, folded(rest, build, MAX_UNFOLDED)));
  fold.addEventListener("toggle", unfold, { once: true });
  return [first, fold];
}

export function shortList(items, toEntry) {
  const toItem = (item) => element("li", {}, toEntry(item));
  return folded(items, (some) => element("ul", {}, some.map(toItem)));
}

export function copyable(text) {
  const code = element("code", {}, text);
  const button = element("button", { type: "button" }, "Copy");
  button.setAttribute("aria-live", "polite");
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    const isCopied = await copy(text);
    button.textContent = isCopied ? "Copied" : "Press Ctrl-C";
  };
  return element("div", { className: "command" }, code, button);
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that is served over plain HTTP has no clipboard, but may copy what is selected.
    return document.execCommand("copy");
  }
}

// Show one of the template's sections, and add to it.
export function fill(id, ...children) {
  byId(id).hidden = false;
  byId(id).append(element("div", {}, children));
}
