"use strict";
// Everything from the results goes in as a text node, so nothing in them can be markup.

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// A sign and a word go with each colour.
const LOOKS = {
  good: ["✓", "passed", "works", "PASSED"],
  bad: ["✗", "failed", "error", "infrastructure", "unfinished", "fails", "FAILED", "ERROR"],
  warn: ["!", "known", "flaky", "stopped", "not-run", "not run", "PARTIAL", "INTERRUPTED", "NOTHING RAN"],
};
const lookOf = (state) => Object.keys(LOOKS).find((look) => LOOKS[look].includes(state)) ?? "";
const signOf = (state) => LOOKS[lookOf(state)]?.[0] ?? "–";

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

function badge(state, text = state, onclick = null) {
  const className = `badge ${lookOf(state)}`;
  const properties = onclick ? { className, onclick, type: "button" } : { className };
  return element(onclick ? "button" : "span", properties, `${signOf(state)} ${text}`);
}

const quiet = (text, tag = "span") => element(tag, { className: "quiet" }, text);
const fileLink = (path, text) =>
  path ? element("a", { href: `./${path.split("/").map(encodeURIComponent).join("/")}` }, text) : text;
const seconds = (value = 0) => `${value < 10 ? value.toFixed(2) : Math.round(value)} s`;
// A box that scrolls has to take the focus, or a keyboard cannot scroll it.
const preformatted = (text) => element("pre", { tabIndex: 0 }, text);
const scrolling = (child) => element("div", { className: "scroll", tabIndex: 0 }, child);

function table(header, rows) {
  const cell = (content, index) =>
    index ? element("td", {}, content) : element("th", { scope: "row" }, content);
  return scrolling(element("table", {},
    element("thead", {}, element("tr", {}, header.map((text) => element("th", { scope: "col" }, text)))),
    element("tbody", {}, rows.map((row) => element("tr", {}, row.map(cell))))));
}

function fill(id, ...children) {
  byId(id).hidden = false;
  byId(id).append(element("div", {}, children));
}
