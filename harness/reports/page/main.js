// The page's entry point: build what never changes, and then show the view that the address names.

import { address, FILTERS, readAddress, rememberPlace, restorePlace } from "./address.js";
import { byId, fitTables } from "./dom.js";
import { CHOICES, setUpFilters, showTests } from "./list.js";
import { showMetric, showMetricLinks } from "./metrics.js";
import { buildOverview } from "./overview.js";
import { data, jobsByName } from "./search.js";
import { plotsFor, showStepLinks, showSteps } from "./steps.js";
import { showTest } from "./test.js";

const VIEWS = ["overview", "tests", "test"];
if (data.compatibility) VIEWS.push("compatibility");
if (data.metrics.length > 0) VIEWS.push("metrics");
if (data.plots.length > 0) VIEWS.push("steps");
const TITLE = document.title;
let isTyping = false;

// An address may be from another run's report. Return the nearest query that this one can answer,
// and a phrase for what it lacks.
function resolve(asked) {
  if (!VIEWS.includes(asked.view)) {
    return { query: { view: "overview", search: "" }, lacking: `view "${asked.view}"` };
  }
  if (asked.view === "test") {
    const jobName = `${asked.cell}/${asked.suite}`;
    const job = jobsByName.get(jobName);
    const test = job?.testsById.get(asked.test);
    if (test) return { query: { view: "test", search: "", job, test } };
    const query = { view: "tests", search: asked.test ?? "" };
    return { query, lacking: `result for that test in ${jobName}` };
  }
  if (asked.view === "metrics" && asked.metric) {
    const isKnown = data.metrics.some((metric) => metric.title === asked.metric);
    if (!isKnown) return { query: asked, lacking: `metric "${asked.metric}"` };
  }
  if (asked.view === "steps") {
    const isLost = asked.test && !plotsFor(asked);
    return { query: asked, lacking: isLost && `training steps of "${asked.test}"` };
  }
  const query = { ...asked };
  const unknown = [];
  for (const id of FILTERS) {
    if (asked[id] && !CHOICES[id].includes(asked[id])) {
      query[id] = "";
      unknown.push(`${id} "${asked[id]}"`);
    }
  }
  return { query, lacking: unknown.join(" and no ") };
}

// Show the view that the address names, and return its element.
function showAddress() {
  const { query, lacking } = resolve(readAddress());
  const { view, job, test } = query;
  byId("lost").hidden = !lacking;
  byId("lost").textContent = lacking ? `This report has no ${lacking}.` : "";
  for (const id of VIEWS) byId(id).hidden = id !== view;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.ariaCurrent = tab.id === `to-${view}` ? "page" : null;
  }
  if (byId("search").value !== query.search) byId("search").value = query.search;
  if (view === "tests") showTests(query);
  if (view === "metrics") showMetric(query.metric);
  if (view === "steps") showSteps(query);
  if (view === "test") showTest(job, test);
  document.title = view === "test" ? `${test.verdict}: ${test.id} in ${job.name}` : TITLE;
  fitTables();
  return byId(view);
}

// Put the search and the filters into the address. What is typed in one go is one step for Back.
function followControls(event) {
  const isSearch = event.target === byId("search");
  const fields = { view: "tests", search: byId("search").value };
  if (!byId("tests").hidden) {
    for (const id of FILTERS) fields[id] = byId(id).value;
  }
  if (isSearch && isTyping) {
    history.replaceState(null, "", address(fields));
  } else {
    rememberPlace(event.target);
    history.pushState(null, "", address(fields));
  }
  isTyping = isSearch;
  showAddress();
}

buildOverview();
showMetricLinks();
showStepLinks();
setUpFilters();
const firstView = showAddress();
// The reader has reloaded the page, or come back from a log.
if (history.state) restorePlace(firstView);

history.scrollRestoration = "manual";
addEventListener("hashchange", () => {
  isTyping = false;
  restorePlace(showAddress());
});
addEventListener("resize", fitTables);
for (const id of ["search", ...FILTERS]) byId(id).addEventListener("input", followControls);
byId("search").addEventListener("change", () => {
  isTyping = false;
});
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (link) rememberPlace(link);
});
// Opening a fold may build or show a table.
document.addEventListener("toggle", () => requestAnimationFrame(fitTables), { capture: true });
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").select();
    byId("search").focus();
  }
});
