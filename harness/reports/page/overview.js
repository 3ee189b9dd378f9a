// The overview and the compatibility view. Neither changes once it is built.

import { address, addressOf } from "./address.js";
import {
  badge,
  byId,
  classOf,
  countOf,
  element,
  fileLink,
  fill,
  folded,
  link,
  preformatted,
  quiet,
  seconds,
  shortList,
  signOf,
  table,
} from "./dom.js";
import { data, grouped, jobsByCell, jobsByName, testAt } from "./search.js";

const MAX_NOTICES = 5;

export function buildOverview() {
  showHeader();
  showNews();
  showCompatibility();
  showGrid();
  showCauses();
  showRates();
  showNotices("deaths", data.deaths);
  showNotices("warnings", data.warnings);
  showFlaky();
  showKnown();
  showOutputs();
  showTimeline();
}

function showHeader() {
  byId("headline").className = classOf(data.word);
  byId("headline").prepend(`${signOf(data.word)} `);
  const facts = [];
  if (data.started) facts.push(new Date(data.started * 1000).toUTCString());
  if (data.duration) facts.push(data.duration);
  if (data.runtime) facts.push(`${data.runtime} runtime`);
  byId("about").textContent = facts.join(" · ");
  for (const notice of data.notices) {
    byId("notices").append(element("p", { className: "notice warn" }, notice));
  }
}

function showNews() {
  for (const [title, entries] of data.news) {
    fill("news", element("h2", {}, title), shortList(entries, newsEntry));
  }
}

function newsEntry({ job: name, test: id, remark }) {
  const text = id ? `${name} ${id}` : name;
  let label = element("code", {}, text);
  const job = jobsByName.get(name);
  // If the job has no such test, as after a fixed build, the link is to the job.
  if (job) label = link(addressOf(job, job.testsById.get(id)), label);
  return [label, ` ${remark}`];
}

function showCompatibility() {
  if (!data.compatibility) return;
  const { sweep, axes, metrics, rows, remarks } = data.compatibility;
  fill(
    "compatibility",
    element("h2", { tabIndex: -1 }, `What works together in ${sweep}`),
    remarks.map((remark) => element("p", {}, remark)),
    table(["Cell", "Result", ...axes, ...metrics, "Why"], rows.map(compatibilityRow)),
  );
  byId("to-compatibility").hidden = false;
  const badges = [];
  for (const [outcome, alike] of grouped(rows, (row) => row.outcome)) {
    badges.push(
      badge(outcome, `${outcome}: ${alike.length}`, address({ view: "compatibility" })),
      " ",
    );
  }
  fill("sweep", element("h2", {}, `The cells of ${sweep}`), element("p", {}, badges));
}

function compatibilityRow({ cell, suite, test, labels, figures, outcome, detail }) {
  const hasJobs = jobsByCell.has(cell);
  let href = null;
  if (hasJobs) {
    href = test ? address({ view: "test", cell, suite, test }) : address({ view: "tests", cell });
  }
  return [cell, badge(outcome, outcome, href), ...labels, ...figures, detail];
}

function showGrid() {
  const { cells, suites, notes, idle, inapplicable } = data.grid;
  function toRow(cell) {
    const jobs = suites.map((suite) => jobsByName.get(`${cell.name}/${suite}`));
    return [[cell.name, quiet(cell.pins, "small")], ...jobs.map(gridEntry)];
  }
  const toInapplicable = link(address({ view: "tests", search: "n/a" }), "Which suites?");
  fill(
    "grid",
    cells.length > 0 && table(["Cell", ...suites], cells.map(toRow)),
    notes.map((note, index) => quiet(`[${index + 1}] ${note}`, "p")),
    idle.map(idleLine),
    inapplicable && quiet([`${inapplicable}. `, toInapplicable], "p"),
  );
}

function idleLine({ status, title, reason, cells }) {
  const toLink = (cell) => link(address({ view: "tests", cell }), cell);
  const toLinks = (some) => element("small", { className: "words" }, some.map(toLink));
  return element(
    "div",
    { className: "idle" },
    badge(status, title),
    ` ${reason}`,
    folded(cells, toLinks),
  );
}

function gridEntry(job) {
  if (!job) return "";
  // The label of a job that did not finish has no figures, so its failures are counted here.
  const verdicts = job.reason ? ["failed", "flaky", "known"] : ["flaky", "known"];
  const counts = { ...job.counts, failed: (job.counts.failed ?? 0) + (job.counts.error ?? 0) };
  const links = [];
  for (const verdict of verdicts) {
    if (!counts[verdict]) continue;
    const href = address({ view: "tests", cell: job.cell, suite: job.suite, verdict });
    links.push(link(href, `${counts[verdict]} ${verdict}`));
  }
  const word = data.words[job.status];
  const entry = jobBadge(job, word);
  entry.append(element("span", { className: "tally" }, job.label.slice(word.length)));
  return element("div", {}, entry, element("small", { className: "words" }, links));
}

// Return a job's coverage, artifacts and summaries.
export function outputsOf(job) {
  const parts = [];
  if (job.coverage) {
    parts.push(element("p", {}, fileLink(job.coverage.file, `Coverage: ${job.coverage.shown}%`)));
  }
  if (job.artifacts.length > 0) {
    const toEntry = ([name, size, madeBy]) => [
      fileLink(`${job.artifacts_folder}/${name}`, name),
      quiet(` ${size}, from ${madeBy}`),
    ];
    parts.push(quiet(`Artifacts: ${job.artifact_count}`, "p"), shortList(job.artifacts, toEntry));
  }
  for (const { title, text } of job.summaries) {
    const summary = element("summary", {}, `Summary: ${title}`);
    parts.push(element("details", {}, summary, preformatted(text)));
  }
  return parts;
}

function showOutputs() {
  const jobs = data.jobs.filter(
    (job) => job.coverage || job.artifacts.length || job.summaries.length,
  );
  if (jobs.length === 0) return;
  const [figure, file] = data.coverage ?? [];
  fill(
    "outputs",
    figure && element("p", {}, fileLink(file, figure)),
    jobs.map((job) => [element("h3", {}, job.name), outputsOf(job)]),
  );
}

function jobBadge(job, text) {
  const node = badge(job.status, text, addressOf(job));
  node.title = `${job.name}: ${job.label}, ${job.reason ?? seconds(job.seconds)}`;
  node.setAttribute("aria-label", node.title);
  return node;
}

function failureLink([job, test]) {
  const lastFailedTry = test.tries?.findLast(([lead]) => lead.outcome !== "passed");
  const remarks = test.remarks?.map((remark) => element("small", {}, remark));
  return [testLink(job, test, lastFailedTry?.[0].title), remarks];
}

function testLink(job, test, ranks) {
  const where = ranks ? `${job.name}, ${ranks}` : job.name;
  return [link(addressOf(job, test), element("code", {}, test.id)), quiet(` in ${where}`)];
}

function showCauses() {
  if (data.groups.length === 0) return;
  fill(
    "causes",
    folded(data.groups, (some) => some.map(causeCard)),
  );
}

function causeCard({ cause, members }) {
  const failures = members.map(testAt);
  const [job, test] = failures[0];
  const change = job.changes.get(test.id);
  return element(
    "div",
    { className: "card" },
    element("h3", {}, badge("failed", cause.category), " ", element("code", {}, cause.error)),
    element("p", {}, cause.advice),
    shortList(failures, failureLink),
    change && element("p", {}, quiet(`${job.name}: `), change),
  );
}

function showRates() {
  if (data.rates.length === 0 && !data.never_failed) return;
  const toEntry = ([job, test]) => [`${test.rate}: `, testLink(job, test)];
  fill("rates", shortList(data.rates.map(testAt), toEntry), quiet(data.never_failed, "p"));
}

function showNotices(id, notices) {
  if (notices.length === 0) return;
  const toCards = (some) => some.map(noticeCard);
  fill(id, folded(notices, toCards, MAX_NOTICES));
}

function noticeCard({ message, details, place, members }) {
  const toLink = (member) => testLink(...testAt(member), member[2]);
  const where = [place, countOf(members.length, "test")].filter(Boolean).join(", ");
  const summary = element("summary", {}, element("code", {}, message), quiet(` ${where}`));
  const body = [details && preformatted(details), shortList(members, toLink)];
  return element("details", { className: "card" }, summary, body);
}

// Return [job, test] pairs.
function testsWith(verdict) {
  const found = [];
  for (const job of data.jobs) {
    for (const test of job.tests) {
      if (test.verdict === verdict) found.push([job, test]);
    }
  }
  return found;
}

function showFlaky() {
  // With a history, the news has them already.
  if (data.news.length > 0) return;
  const flaky = testsWith("flaky");
  if (flaky.length > 0) fill("flaky", shortList(flaky, failureLink));
}

function showKnown() {
  const byReason = grouped(testsWith("known"), ([, test]) => test.known_because ?? "");
  function toEntry([reason, members]) {
    const href = address({ view: "tests", search: reason, verdict: "known" });
    return [link(href, countOf(members.length, "test")), `: ${reason}`];
  }
  if (byReason.size > 0) fill("known", shortList([...byReason], toEntry));
}

const endOf = (job) => job.started + job.seconds;

// Return [name, jobs] pairs. Each GPU has a lane. Other jobs take the first CPU lane that is free.
function lanesOf(jobs) {
  const gpuLanes = new Map();
  const cpuLanes = [];
  for (const job of jobs) {
    for (const gpu of job.gpus) {
      if (!gpuLanes.has(gpu)) gpuLanes.set(gpu, []);
      gpuLanes.get(gpu).push(job);
    }
    if (job.gpus.length > 0) continue;
    const free = cpuLanes.find((lane) => endOf(lane.at(-1)) <= job.started + 0.1);
    if (free) {
      free.push(job);
    } else {
      cpuLanes.push([job]);
    }
  }
  const namedCpuLanes = cpuLanes.map((lane, index) => [`CPU ${index + 1}`, lane]);
  return [...gpuLanes].sort().concat(namedCpuLanes);
}

function showTimeline() {
  const jobs = data.jobs.filter((job) => job.started).sort((a, b) => a.started - b.started);
  if (jobs.length === 0) return;
  const start = jobs[0].started;
  // It is a divisor, so it is never 0.
  let span = 0.001;
  for (const job of jobs) span = Math.max(span, endOf(job) - start);
  function toBar(job) {
    const bar = jobBadge(job, job.name);
    bar.style.left = `${(100 * (job.started - start)) / span}%`;
    bar.style.width = `${(100 * job.seconds) / span}%`;
    return bar;
  }
  function toLane([name, lane]) {
    const track = element("div", { className: "track" }, lane.map(toBar));
    return element("div", { className: "lane" }, element("span", { title: name }, name), track);
  }
  fill(
    "timeline",
    lanesOf(jobs).map(toLane),
    quiet(`${seconds(span)} from first start to last end`, "p"),
  );
}
