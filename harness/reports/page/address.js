// Every view has an address, and the page shows what its address says and nothing else.

import { byId } from "./dom.js";

export const FILTERS = ["cell", "suite", "verdict"];

export function address(fields) {
  const given = Object.entries(fields).filter(([, value]) => value);
  return `#${new URLSearchParams(given)}`;
}

// Return the address of a test, or without one of its job.
export function addressOf({ cell, suite }, test) {
  if (test) return address({ view: "test", cell, suite, test: test.id });
  return address({ view: "tests", cell, suite });
}

export function readAddress() {
  const fields = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { view: document.body.dataset.home, search: "", ...fields };
}

function linksTo(href) {
  const isSuchALink = (link) => link.getAttribute("href") === href && link.checkVisibility();
  return [...document.links].filter(isSuchALink);
}

// Let Back return to the place that the reader left, and to the link or control that they left by.
export function rememberPlace(focused) {
  const href = focused.getAttribute("href");
  const focus = href ? { href, index: linksTo(href).indexOf(focused) } : { id: focused.id };
  const rows = byId("list").childElementCount;
  history.replaceState({ scroll: scrollY, rows, focus }, "");
}

// Without a remembered place, the link that had the focus is gone. A keyboard then carries on from
// the view's heading.
export function restorePlace(view) {
  const { scroll = 0, focus = {} } = history.state ?? {};
  const focused = focus.href ? linksTo(focus.href)[focus.index] : byId(focus.id);
  const target = focused?.checkVisibility() ? focused : view.querySelector("h2[tabindex]");
  target.focus({ preventScroll: true });
  scrollTo(0, scroll);
}
