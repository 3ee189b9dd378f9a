// The view of one test in one job.

import { addressOf } from "./address.js";
import {
  badge,
  byId,
  element,
  firstLine,
  folded,
  link,
  preformatted,
  quiet,
  seconds,
  shortList,
  table,
} from "./dom.js";
import { logLink, rerunOf, verdictLines, versionsOf } from "./list.js";
import { addressOfMetric } from "./metrics.js";
import { data, jobsBySuite, resultsOf } from "./search.js";
import { plotsOfTest } from "./steps.js";

export function showTest(job, test) {
  const { cause } = test;
  const view = element(
    "div",
    {},
    element("h2", { tabIndex: -1 }, badge(test.verdict), " ", element("code", {}, test.id)),
    element("p", {}, "In ", link(addressOf(job), job.name), quiet(` · ${seconds(test.seconds)}`)),
    test.known_because && element("p", {}, `Known: ${test.known_because}`),
    test.message && preformatted(test.message),
    test.remarks?.map((remark) => element("p", { className: "notice warn" }, remark)),
    test.verdict === "passed" && test.rate && element("p", {}, `Failed in ${test.rate}.`),
    test.unmet_expectation && element("p", {}, test.unmet_expectation),
    cause && element("p", {}, element("strong", {}, `${cause.category}: `), cause.advice),
    job.changes.has(test.id) &&
      element("p", { className: "notice warn" }, job.changes.get(test.id)),
    linkToMetric(job, test),
    test.relaunched && quiet("It ran in a fresh launch, without the tests before it.", "p"),
    rerunOf(job, test),
    plotsOfTest(job, test),
    triesOf(test),
    warningsOf(test),
    logLink(job),
    versionsOf(job),
    inEveryCell(job, test),
  );
  byId("test").replaceChildren(view);
}

function linkToMetric(job, test) {
  const metric = data.metrics.find(
    ({ suite, cells }) => suite === job.suite && cells[0].failure === test.id,
  );
  if (!metric) return null;
  const text = `${metric.title} over the nights, and in other cells`;
  return element("p", {}, link(addressOfMetric(metric), text));
}

function triesOf({ tries = [] }) {
  const toPanels = (groups) => element("div", { className: "ranks" }, groups.map(ranksPanel));
  return tries.map((groups, index) => [
    tries.length > 1 && element("h3", {}, `Try ${index + 1} of ${tries.length}`),
    folded(groups, toPanels),
  ]);
}

function warningsOf({ warnings }) {
  if (!warnings) return null;
  const toEntry = ({ message, details }) => element("code", {}, details || message);
  return [element("h3", {}, "Warnings"), shortList(warnings, toEntry)];
}

function inEveryCell(job, test) {
  const row = {
    jobs: jobsBySuite.get(job.suite),
    id: test.id,
    synthetic: test.synthetic,
  };
  const results = resultsOf(row, {}, []);
  if (results.length < 2) return null;
  return [element("h3", {}, "In every cell"), verdictLines(results)];
}

function ranksPanel(group) {
  return element(
    "div",
    {},
    element("strong", {}, `${group.title ?? "Run"} `),
    badge(group.outcome),
    quiet(` ${seconds(group.seconds)}`),
    group.message && element("p", {}, firstLine(group.message)),
    group.details && preformatted(group.details),
    group.deaths?.map(([message, details]) => [
      element("p", { className: "notice warn" }, message),
      details && preformatted(details),
    ]),
    textsByRank(group.differences, (ranks) => `On ${ranks}`),
    group.properties && table(["Property", "Value", "From"], group.properties),
    textsByRank(group.outputs, (ranks) => (ranks ? `Output of ${ranks}` : "Output")),
  );
}

// `texts` holds [ranks, text] pairs.
function textsByRank(texts, titleOf) {
  if (!texts) return null;
  const toBlock = ([ranks, text]) => [quiet(titleOf(ranks), "p"), preformatted(text)];
  return folded(texts, (some) => some.map(toBlock), 2);
}
