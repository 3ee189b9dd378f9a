// The view of all tests, or of one job's. Only a page of the list is built at a time.

import { address, addressOf, FILTERS } from "./address.js";
import {
  badge,
  byId,
  copyable,
  countOf,
  element,
  fileLink,
  firstLine,
  link,
  quiet,
  seconds,
  table,
} from "./dom.js";
import { outputsOf } from "./overview.js";
import {
  data,
  grouped,
  jobsByCell,
  jobsByName,
  jobsBySuite,
  lineWith,
  resultsOf,
  search,
  VERDICTS,
} from "./search.js";

const PAGE = 100;
export const CHOICES = {
  cell: [...jobsByCell.keys()],
  suite: [...jobsBySuite.keys()],
  verdict: VERDICTS,
};
let listed = { rows: [], query: null, terms: [] };

export function setUpFilters() {
  for (const id of FILTERS) {
    byId(id).append(new Option("All", ""));
    for (const name of CHOICES[id]) byId(id).append(new Option(name, name));
  }
  byId("more").addEventListener("click", () => {
    const firstAdded = showMore(PAGE);
    firstAdded?.querySelector("a").focus();
  });
}

export function showTests(query) {
  const { rows, hidden, terms } = search(query);
  listed = { rows, query, terms };
  const isSearch = terms.length > 0;
  for (const id of FILTERS) byId(id).value = query[id] ?? "";
  const hints = [filterHint(query, hidden, isSearch), isSearch && searchHint()];
  byId("hint").replaceChildren(element("div", {}, hints));
  byId("job").replaceChildren();
  const job = jobsByName.get(`${query.cell}/${query.suite}`);
  if (job) byId("job").append(jobPanel(job));
  byId("list").replaceChildren();
  showMore(Math.max(PAGE, history.state?.rows ?? 0));
}

function filterHint(query, hidden, isSearch) {
  if (hidden.all === 0) return null;
  const noun = isSearch ? "matching result" : "result";
  const className = isSearch ? "notice warn" : "quiet";
  let text = `The filters hide ${countOf(hidden.all, noun)}`;
  if (hidden.red > 0) text += `, including ${countOf(hidden.red, "failure")}`;
  const clear = link(address({ view: "tests", search: query.search }), "Clear the filters");
  return element("p", { className }, `${text}. `, clear);
}

function searchHint() {
  const knowsNoTest = (job) =>
    job.unreached.length === 0 && job.tests.every((test) => test.synthetic);
  const applies = (job) => job.status !== "not-applicable";
  const isUnknown = (jobs) => jobs.every(knowsNoTest) && jobs.some(applies);
  const suites = CHOICES.suite.filter((suite) => isUnknown(jobsBySuite.get(suite)));
  if (suites.length === 0) return null;
  return quiet(
    `No test of ${suites.join(", ")} ran, so the search does not know their names.`,
    "p",
  );
}

// Add rows to the list, and return the first of them.
function showMore(count) {
  const list = byId("list");
  const { rows, query, terms } = listed;
  const start = list.childElementCount;
  const added = rows.slice(start, start + count).map((row) => listRow(row, query, terms));
  list.append(...added);
  const countTests = (some) => some.filter((row) => row.id !== null).length;
  const shown = countTests(rows.slice(0, list.childElementCount));
  const tests = countTests(rows);
  let text = `${shown.toLocaleString("en")} of ${countOf(tests, "test")}`;
  if (tests < rows.length) {
    const suites = `${countOf(rows.length - tests, "suite")} with jobs that did not run or finish`;
    text = tests > 0 ? `${text}, and ${suites}` : suites;
  }
  byId("count").textContent = text;
  byId("more").hidden = list.childElementCount === rows.length;
  return added[0];
}

function addressOfResult(job, result) {
  return result.isAbsent ? addressOf(job) : addressOf(job, result);
}

function listRow(row, query, terms) {
  const results = resultsOf(row, query, terms);
  let name = `The suite ${row.suite}`;
  if (row.id !== null) {
    const [job, result] = results[0];
    name = [
      link(addressOfResult(job, result), element("code", {}, row.id)),
      quiet(row.suite, "small"),
    ];
  }
  return element(
    "div",
    { className: "test" },
    element("div", {}, name),
    element("div", {}, verdictLines(results), foundLine(results[0][1], terms)),
  );
}

// Quote where the search found its text, unless the row shows that already.
function foundLine(result, terms) {
  const line = terms.length > 0 && firstLine(lineWith(result, terms));
  if (!line || reasonOf(result).includes(line)) return null;
  return element("small", { className: "found" }, element("code", {}, line));
}

function reasonOf({ known_because, message, rate }) {
  const reason = firstLine(known_because ?? message);
  return rate ? `Failed in ${rate}. ${reason}` : reason;
}

// Return one line for all the cells that have the same verdict for the same reason.
export function verdictLines(results) {
  const groups = grouped(results, ([, result]) => `${result.verdict} ${reasonOf(result)}`);
  return [...groups.values()].map(verdictLine);
}

function verdictLine(alike) {
  const [, first] = alike[0];
  const word = first.verdict === "not run" ? data.words["not-run"] : first.verdict;
  const links = alike.map(([job, result]) => link(addressOfResult(job, result), job.cell));
  const cells = element("div", { className: "words" }, links);
  const reason = reasonOf(first);
  const details = element("div", {}, cells, reason && quiet(reason, "small"));
  return element("div", { className: "verdict" }, badge(first.verdict, word), details);
}

function jobPanel(job) {
  const facts = [];
  if (job.ranks) facts.push(countOf(job.ranks, "rank"));
  if (job.workers) facts.push(countOf(job.workers, "worker"));
  if (job.started) facts.push(seconds(job.seconds));
  if (job.source) facts.push(`tests from ${job.source}`);
  return element(
    "div",
    { className: "card" },
    element("h3", {}, badge(job.status, data.words[job.status]), ` ${job.name}`),
    job.reason && element("p", {}, job.reason),
    quiet(facts.join(" · "), "p"),
    job.checks.map(checkLine),
    rerunOf(job),
    logLink(job),
    outputsOf(job),
    versionsOf(job),
  );
}

function checkLine({ name, state, remark }) {
  return element("p", {}, badge(state, `${name}: ${state}`), ` ${remark}`);
}

function shellWord(text) {
  if (/^[\w@%+=:,./-]+$/.test(text)) return text;
  const escaped = text.replaceAll("'", `'"'"'`);
  return `'${escaped}'`;
}

export function rerunOf(job, test) {
  if (job.status === "not-applicable") return null;
  if (!job.rerun) return quiet("These results do not record a command that would rerun it.", "p");
  const selector = test?.selector ?? test?.id;
  if (test?.after && !selector) return null;
  let command = job.rerun.start;
  if (selector) {
    for (const earlier of test.after ?? []) command += ` --after ${shellWord(earlier)}`;
    command += ` --test ${shellWord(selector)}`;
  }
  if (job.rerun.for_pytest) command += ` ${job.rerun.for_pytest}`;
  let text = `To rerun ${selector ? "it" : "the job"}, run this in your copy of the project.`;
  if (test?.why_not_alone) text = `${test.why_not_alone} ${text}`;
  return [
    quiet(text, "p"),
    copyable(command),
    job.rerun.needs_files &&
      quiet("You need your own copy of what --source or --package names.", "p"),
  ];
}

export function logLink(job) {
  if (!job.log) return null;
  return element("p", {}, fileLink(job.log, "The whole log"));
}

export function versionsOf(job) {
  if (job.versions.length === 0) return null;
  const rows = [];
  let anyDiffers = false;
  for (const [name, pinned, loaded, differs] of job.versions) {
    if (differs) anyDiffers = true;
    const shown = differs ? badge("failed", `${loaded} differs`) : loaded;
    rows.push([name, pinned, shown]);
  }
  return element(
    "details",
    { open: anyDiffers },
    element("summary", {}, "Pinned and loaded versions"),
    table(["Library", "Pinned", "Loaded"], rows),
  );
}
