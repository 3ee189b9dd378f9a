// The parts above the list of tests.

const MAX_LISTED = 8;

function showHeader() {
  byId("headline").className = lookOf(data.word);
  byId("headline").prepend(`${signOf(data.word)} `);
  const started = data.started && new Date(data.started * 1000).toUTCString();
  const facts = [started, data.duration, data.runtime && `${data.runtime} runtime`];
  byId("about").textContent = facts.filter(Boolean).join(" · ");
}

// Long lists are folded, and their rest is built only when it is opened.
function shortList(items, toEntry) {
  const list = (some) => element("ul", {}, some.map((item) => element("li", {}, toEntry(item))));
  const rest = items.slice(MAX_LISTED);
  const fold = rest.length > 0 && element("details", {}, element("summary", {}, `${rest.length} more`));
  if (fold) fold.addEventListener("toggle", () => fold.append(list(rest)), { once: true });
  return [list(items.slice(0, MAX_LISTED)), fold];
}

function showNews() {
  for (const [title, entries] of data.news) {
    const toEntry = ([name, remark]) => [element("code", {}, name), ` ${remark}`];
    fill("news", element("h2", {}, title), shortList(entries, toEntry));
  }
}

function showCompatibility() {
  if (!data.compatibility) return;
  const { sweep, axes, rows, remarks } = data.compatibility;
  const toRow = (row) => [...Object.values(row.labels), badge(row.outcome), row.detail ?? ""];
  fill("compatibility", element("h2", {}, `What works together in ${sweep}`),
    table([...axes, "Result", "Why"], rows.map(toRow)),
    remarks.map((remark) => element("p", {}, remark)));
}

function showGrid() {
  const jobs = new Map(data.jobs.map((job) => [`${job.cell}/${job.suite}`, job]));
  const rows = data.cells.map((cell) => [
    [cell.name, quiet(cell.pins, "small")],
    ...data.suites.map((suite) => {
      const job = jobs.get(`${cell.name}/${suite}`);
      return job ? jobButton(job, job.label) : "";
    }),
  ]);
  fill("grid", table(["Cell", ...data.suites], rows),
    data.notes.map((note, index) => quiet(`[${index + 1}] ${note}`, "p")),
    data.notices.map((notice) => element("p", {}, notice)));
}

// A job's coverage, artifacts and summaries.
function outputsOf(job) {
  const toEntry = ([name, size, madeBy]) =>
    [fileLink(`${job.artifacts_folder}/${name}`, name), quiet(` ${size}, from ${madeBy}`)];
  return [
    job.coverage && element("p", {}, fileLink(job.coverage.file, `Coverage: ${job.coverage.shown}%`)),
    job.artifacts.length > 0 && [quiet(`Artifacts: ${job.artifact_count}`, "p"), shortList(job.artifacts, toEntry)],
    job.summaries.map(({ title, text }) =>
      element("details", {}, element("summary", {}, `Summary: ${title}`), preformatted(text))),
  ];
}

function showOutputs() {
  const jobs = data.jobs.filter((job) => job.coverage || job.artifacts.length || job.summaries.length);
  if (!jobs.length) return;
  const [figure, file] = data.coverage ?? [];
  fill("outputs", figure && element("p", {}, fileLink(file, figure)),
    jobs.map((job) => [element("h3", {}, `${job.cell}/${job.suite}`), outputsOf(job)]));
}

function jobButton(job, text) {
  const button = badge(job.status, text, () => goTo({ cell: job.cell, suite: job.suite }));
  button.title = `${job.cell}/${job.suite}: ${job.reason ?? `${job.label}, ${seconds(job.seconds)}`}`;
  button.setAttribute("aria-label", button.title);
  return button;
}

function showCauses() {
  if (!data.groups.length) return;
  const toLink = ([jobIndex, testIndex]) => {
    const job = data.jobs[jobIndex];
    const test = job.tests[testIndex];
    const onclick = () => goTo({ cell: job.cell, suite: job.suite, search: test.id }, test);
    const link = element("button", { className: "link", type: "button", onclick }, test.id);
    const ranks = test.message?.match(/^ranks? \d+((, |-)\d+)*/);
    return [link, quiet(` in ${job.cell}/${job.suite}${ranks ? `, ${ranks[0]}` : ""}`)];
  };
  const toCard = ({ cause, members }) => element("div", { className: "cause" },
    element("h3", {}, badge("failed", cause.category), " ", element("code", {}, cause.error)),
    element("p", {}, cause.advice), shortList(members, toLink));
  const [first, rest] = [data.groups.slice(0, MAX_LISTED), data.groups.slice(MAX_LISTED)];
  const fold = rest.length > 0 && element("details", {}, element("summary", {}, `${rest.length} more causes`));
  if (fold) fold.addEventListener("toggle", () => fold.append(element("div", {}, rest.map(toCard))), { once: true });
  fill("causes", first.map(toCard), fold);
}

// Each GPU has a lane. Jobs without one take the first CPU lane that is free.
function lanesOf(jobs) {
  const gpus = new Map();
  const cpus = [];
  for (const job of jobs) {
    for (const gpu of job.gpus) gpus.set(gpu, [...(gpus.get(gpu) ?? []), job]);
    if (job.gpus.length) continue;
    const free = cpus.find((lane) => lane.at(-1).started + lane.at(-1).seconds <= job.started + 0.1);
    if (free) free.push(job); else cpus.push([job]);
  }
  return [...[...gpus].sort(), ...cpus.map((lane, index) => [`CPU ${index + 1}`, lane])];
}

function showTimeline() {
  const jobs = data.jobs.filter((job) => job.started).sort((a, b) => a.started - b.started);
  if (!jobs.length) return;
  const start = jobs[0].started;
  const span = jobs.reduce((most, job) => Math.max(most, job.started + job.seconds - start), 0.001);
  const toBar = (job) => {
    const bar = jobButton(job, `${job.cell}/${job.suite}`);
    bar.style.left = `${(100 * (job.started - start)) / span}%`;
    bar.style.width = `${(100 * job.seconds) / span}%`;
    return bar;
  };
  const toLane = ([name, lane]) => element("div", { className: "lane" },
    element("span", { title: name }, name), element("div", { className: "track" }, lane.map(toBar)));
  fill("timeline", lanesOf(jobs).map(toLane), quiet(`${seconds(span)} from first start to last end`, "p"));
}
