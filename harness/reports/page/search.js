// The results, and the search in them. A row has one test's result in every cell, whether it ran
// there or not. Each suite also has a row without an id, for its jobs that did not run or finish.

import { byId } from "./dom.js";

// harness/reports/html.py writes this.
export const data = JSON.parse(byId("data").textContent);

// From the most to the least urgent. The last three are for a job that has no result for a test.
export const VERDICTS = [
  "error",
  "failed",
  "flaky",
  "known",
  "passed",
  "skipped",
  "not run",
  "no result",
  "n/a",
];
// What people call a fault, beside what its message or its category calls it.
const OTHER_NAMES = [
  [/\bSIGSEGV\b|segmentation fault/i, "segfault, segmentation fault, SIGSEGV"],
  [/\bSIGABRT\b/, "aborted"],
  [/^stall$/m, "hangs, hanging, hung, deadlock, stuck, timeout"],
  [/^out-of-memory$/m, "out of memory, OOM"],
  [/^divergence$/m, "diverged, drifted"],
];
// These are also inside everyday words, such as "change" and "install".
const ONLY_AT_A_WORDS_START = ["hang", "oom", "stall"];
const RED = ["error", "failed"];
const VERDICT_OF_STATUS = { "not-run": "not run", "not-applicable": "n/a" };

export function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

for (const job of data.jobs) {
  job.name = `${job.cell}/${job.suite}`;
  job.changes = new Map(job.changes);
  job.testsById = new Map();
  for (const test of job.tests) {
    // Ids that differ only in a secret are alike here, and a pass must not hide a failure.
    const earlier = job.testsById.get(test.id);
    if (!RED.includes(earlier?.verdict)) job.testsById.set(test.id, test);
  }
  const ranNoTest = job.tests.every((test) => test.synthetic);
  job.absence = absenceOf(job, ranNoTest ? job.tests[0] : null);
}

// Return the [job, test] pair that a group's member stands for.
export function testAt([jobIndex, testIndex]) {
  const job = data.jobs[jobIndex];
  return [job, job.tests[testIndex]];
}

// Thousands of tests may have one warning, so it is stored once.
for (const warning of data.warnings) {
  for (const member of warning.members) {
    const [, test] = testAt(member);
    test.warnings ??= [];
    test.warnings.push(warning);
  }
}

export const jobsByName = new Map(data.jobs.map((job) => [job.name, job]));
export const jobsByCell = grouped(data.jobs, (job) => job.cell);
export const jobsBySuite = grouped(data.jobs, (job) => job.suite);

// Return the stand-in for a result that a job lacks. `blocker` is what kept the test from running.
function absenceOf(job, blocker) {
  let message = "It was not among this job's tests.";
  if (blocker) message = `${blocker.id}: ${blocker.message ?? blocker.verdict}`;
  const verdict = VERDICT_OF_STATUS[job.status] ?? "no result";
  return { verdict, message: job.reason ?? message, isAbsent: true };
}

function resultIn(job, { id, synthetic }) {
  if (id === null) return job.reason ? job.absence : null;
  const result = job.testsById.get(id);
  if (result || synthetic) return result;
  if (job.tests.length === 0) return job.absence;
  // Another cell skipped this file, or failed to import it. This one has rows for its tests.
  if (hasTestsIn(job, id)) return null;
  const enclosing = enclosingResult(job, id);
  if (enclosing?.verdict === "skipped") return enclosing;
  return enclosing ? absenceOf(job, enclosing) : job.absence;
}

// Return the folders, the file and the classes that a test is in.
function scopesOf(id) {
  return [...id.matchAll(/::|\//g)].map((separator) => id.slice(0, separator.index));
}

// One that was skipped, or could not be imported, has a result of its own.
function enclosingResult(job, id) {
  const [script, module] = id.split("::");
  const ids = [...scopesOf(id), `${script}::(import ${module})`];
  return ids.map((scope) => job.testsById.get(scope)).find(Boolean);
}

function hasTestsIn(job, scope) {
  job.scopes ??= new Set(job.tests.flatMap((test) => scopesOf(test.id)));
  return job.scopes.has(scope);
}

// They are built for the first search, which keeps the overview quick to open.
let cachedRows = null;

function allRows() {
  cachedRows ??= [...jobsBySuite].flatMap(([suite, jobs]) => rowsOfSuite(suite, jobs));
  return cachedRows;
}

function rowsOfSuite(suite, jobs) {
  const rows = new Map([[null, { suite, jobs, id: null }]]);
  function add(id, synthetic) {
    if (!rows.has(id)) rows.set(id, { suite, jobs, id, synthetic });
  }
  for (const job of jobs) {
    for (const test of job.tests) add(test.id, test.synthetic);
    for (const id of job.unreached) add(id, false);
  }
  return [...rows.values()];
}

// Return what only a test's own view shows of it.
function detailsOf({ message, cause, remarks = [], tries = [], warnings = [] }) {
  const texts = [message, cause?.error, cause?.advice, ...remarks];
  for (const warning of warnings) texts.push(warning.message);
  for (const ranks of tries.flat()) {
    const { differences = [], outputs = [], properties = [], deaths = [] } = ranks;
    texts.push(ranks.message, ranks.details, ...deaths.flat());
    for (const [, text] of [...differences, ...outputs]) texts.push(text);
    for (const [name, value] of properties) texts.push(`${name}: ${value}`);
  }
  return texts.join("\n");
}

function searchableText(job, result) {
  if (result.text === undefined) {
    const { verdict, message, known_because, cause } = result;
    const fault = [cause?.category, cause?.error, message].join("\n");
    const otherNames = OTHER_NAMES.filter(([sign]) => sign.test(fault)).map(([, names]) => names);
    const texts = [job.name, verdict, known_because, cause?.category, ...otherNames];
    if (result.isAbsent) texts.push(data.words[job.status]);
    texts.push(detailsOf(result), job.changes.get(result.id));
    result.text = texts.join("\n").toLowerCase();
  }
  return result.text;
}

// Both are in lower case.
function contains(text, term) {
  if (ONLY_AT_A_WORDS_START.includes(term)) return new RegExp(`(?<![a-z])${term}`).test(text);
  return text.includes(term);
}

// Return the first line of a result's details that has one of the terms.
export function lineWith(result, terms) {
  const hasATerm = (line) => terms.some((term) => contains(line.toLowerCase(), term));
  return detailsOf(result).split("\n").find(hasATerm);
}

// Call `visit` with each job and result of a row that has all the terms.
function eachFound(row, terms, visit) {
  const name = row.id?.toLowerCase() ?? "";
  const notInName = terms.filter((term) => !contains(name, term));
  for (const job of row.jobs) {
    const result = resultIn(job, row);
    if (!result) continue;
    // A job's reason finds the job once, and not each test that it lacks.
    const hasText = !result.isAbsent || row.id === null;
    const isInText = (term) => hasText && contains(searchableText(job, result), term);
    if (notInName.every(isInText)) visit(job, result);
  }
}

function passesFilters({ cell, suite, verdict }, job, result) {
  if (cell && job.cell !== cell) return false;
  if (suite && job.suite !== suite) return false;
  if (verdict === "failed") return RED.includes(result.verdict);
  return !verdict || result.verdict === verdict;
}

const urgencyOf = (result) => VERDICTS.indexOf(result.verdict);

// Return what a query finds in a row, as [job, result] pairs, the most urgent first.
export function resultsOf(row, query, terms) {
  const found = [];
  eachFound(row, terms, (job, result) => {
    if (passesFilters(query, job, result)) found.push([job, result]);
  });
  return found.sort(([, a], [, b]) => urgencyOf(a) - urgencyOf(b));
}

// Return the rows that a query finds, the most urgent first, and a count of what its filters hide.
// Its text is taken as a phrase. If nothing has that phrase, its words may stand anywhere.
export function search(query) {
  const phrase = query.search.trim().toLowerCase();
  const found = searchFor(query, phrase ? [phrase] : []);
  const words = phrase.split(/\s+/);
  const isInVain = found.rows.length === 0 && found.hidden.all === 0;
  return isInVain && words.length > 1 ? searchFor(query, words) : found;
}

function searchFor(query, terms) {
  const rowsByUrgency = VERDICTS.map(() => []);
  const hidden = { all: 0, red: 0 };
  for (const row of allRows()) {
    let urgency = Infinity;
    eachFound(row, terms, (job, result) => {
      if (passesFilters(query, job, result)) {
        urgency = Math.min(urgency, urgencyOf(result));
      } else {
        hidden.all += 1;
        if (RED.includes(result.verdict)) hidden.red += 1;
      }
    });
    if (urgency !== Infinity) rowsByUrgency[urgency].push(row);
  }
  return { rows: rowsByUrgency.flat(), hidden, terms };
}
