import { call, jobRoute, poll, READ_ONLY, serviceUrl } from "./api.js";
import { fill, h, patch } from "./dom.js";
import {
  ago,
  bytes,
  capitalized,
  duration,
  jobModel,
  moment,
  plural,
  secondsBetween,
  sizeChange,
  targetName,
} from "./format.js";
import { labelChips } from "./job_heading.js";
import { parseLabel } from "./labels.js";
import { Meter } from "./progress.js";
import { ticks } from "./ticks.js";
import { badge, empty, notice, problem, snippet, table } from "./widgets.js";

const STATUSES = ["queued", "running", "succeeded", "rejected", "failed", "cancelled"];
const PAGE_JOBS = 25;

// By job. They never change, and unlike reports they stay small for any model.
const manifests = new Map();
const fetching = new Set();

export async function jobsPage({ root, signal, query, setTitle }) {
  const [list, load, meter] = [h("div", empty("Loading…")), h("p.muted"), new Meter()];
  const [action, reason, ticked] = [h("div"), h("div"), ticks()];
  let access;
  setTitle("Jobs");
  fill(
    root,
    h("div.heading", h("div", h("h1", "Jobs"), load), action),
    reason,
    filters(query),
    list,
    ticked.bar,
  );
  const asked = new URLSearchParams(query);
  if (!asked.has("limit")) asked.set("limit", PAGE_JOBS);
  await poll(signal, 1.5, async () => {
    if (!access) {
      access = await call("access");
      fill(action, startButton(access, "New job", "#/new"));
      fill(reason, !access.may_write && notice(READ_ONLY));
    }
    let page, fleet;
    try {
      [page, fleet] = await Promise.all([call(`jobs?${asked}`), call("workers")]);
    } catch (error) {
      if (error.status !== 422) throw error;
      fill(list, problem(error.message));
      return false;
    }
    patch(
      load,
      h("a", { href: "#/workers" }, plural(fleet.workers.length, "worker")),
      queueDepths(fleet),
    );
    for (const job of page.jobs) if (job.output && !manifests.has(job.id)) fetchManifest(job);
    // Slow storage must not hold the list back. A late size shows at the next poll.
    await Promise.race([Promise.all(fetching), new Promise((resolve) => setTimeout(resolve, 300))]);
    patch(list, page.jobs.length ? jobTable(page, query, meter, ticked) : noJobs(query, access));
  });
}

const startButton = ({ may_write: mayWrite }, title, href) =>
  mayWrite ? h("a.button.primary", { href }, title) : h("button", { disabled: true }, title);

function fetchManifest(job) {
  manifests.set(job.id, null);
  const reply = call(jobRoute(job.id, "files", "weighbridge-manifest.json"))
    .then((manifest) => manifests.set(job.id, manifest))
    // A result that has been moved away leaves its size blank.
    .catch((error) => error.isOutage && manifests.delete(job.id))
    .finally(() => fetching.delete(reply));
  fetching.add(reply);
}

function queueDepths({ queues }) {
  const sum = (field) => queues.reduce((total, queue) => total + queue[field], 0);
  return ` · ${plural(sum("running"), "unit")} running, ${sum("waiting")} waiting`;
}

/** The list's address with `changes`. Changing a filter goes back to the first page. */
function address(query, changes) {
  const next = new URLSearchParams(query);
  for (const [name, values] of Object.entries({ cursor: null, ...changes })) {
    next.delete(name);
    for (const value of [values].flat()) if (value) next.append(name, value);
  }
  return next.size ? `#/?${next}` : "#/";
}

function filters(query) {
  const labels = query.getAll("label");
  const choice = (status) => {
    const attributes = { id: `status-${status}`, href: address(query, { status }) };
    const isChosen = query.get("status") === status;
    return h(
      "a",
      { ...attributes, "aria-current": isChosen && "true" },
      capitalized(status ?? "all"),
    );
  };
  const remover = (label) => {
    const href = address(query, { label: labels.filter((other) => other !== label) });
    return h("a.chip", { href, "aria-label": `Remove the filter ${label}` }, label, " ×");
  };
  const input = h("input", {
    id: "label-filter",
    required: true,
    "aria-describedby": "label-error",
    oninput: () => complain(null),
    placeholder: "Filter by label: name=value",
    "aria-label": "Filter by label",
  });
  const error = h("p.error", { id: "label-error", role: "alert" });
  function complain(message) {
    fill(error, message);
    input.ariaInvalid = message ? "true" : null;
  }
  function onsubmit(event) {
    event.preventDefault();
    try {
      const label = parseLabel(input.value).join("=");
      location.hash = address(query, { label: [...new Set([...labels, label])] });
    } catch ({ message }) {
      complain(message);
    }
  }
  return h(
    "div.filters",
    h("nav.segments", { "aria-label": "Status" }, [null, ...STATUSES].map(choice)),
    h("form", { onsubmit }, labels.map(remover), error, input),
  );
}

function jobTable({ jobs, next_cursor: cursor }, query, meter, ticked) {
  const took = (job) => job.started_at && duration(secondsBetween(job.started_at, job.finished_at));
  const columns = [
    { title: "Model", cell: (job) => model(job, ticked) },
    { title: "Status", cell: (job) => badge(job.status) },
    { title: "Verdict", cell: (job) => (job.finished_at ? outcome(job) : meter.draw(job)) },
    { title: "Size", cell: size, numeric: true },
    { title: "Duration", cell: took, numeric: true },
    {
      title: "Created",
      cell: ({ created_at: at }) => h("time", { title: moment(at) }, ago(at)),
      numeric: true,
    },
  ];
  const links = [
    query.has("cursor") && h("a.button", { href: address(query, {}) }, "Newest"),
    cursor && h("a.button", { href: address(query, { cursor }) }, "Older"),
  ];
  return h("div.card.jobs", table(columns, jobs), links.some(Boolean) && h("div.pager", links));
}

function model(job, ticked) {
  const { id, request } = job;
  const [name, target] = [jobModel(request), targetName(request)];
  return h(
    "div.named",
    ticked.box(job, `${name}, ${target}`),
    h(
      "div",
      h("a.model", { href: `#/jobs/${id}`, title: request.source }, name),
      h("div.chips", h("span.muted.small", target), labelChips(request.labels, true)),
    ),
  );
}

function outcome({ verdict, error }) {
  return error
    ? h("div.reason", { title: error.message }, error.message)
    : verdict && badge(verdict);
}

function size(job) {
  const { source_bytes: before, output_bytes: after } = manifests.get(job.id) ?? {};
  return after && [bytes(after), h("div.muted.small", sizeChange(before, after))];
}

function noJobs(query, access) {
  if (query.size)
    return h("div.card", empty("No job matches. ", h("a", { href: "#/" }, "Show all jobs")));
  const { example_source: source } = access;
  const example = source && [
    startButton(access, "Convert SmolLM2-135M to FP8", `#/new?${new URLSearchParams({ source })}`),
    access.may_write &&
      snippet("Or from a terminal", `weighbridge submit ${source} --format fp8 --url ${serviceUrl()}`),
  ];
  const withoutHub = [
    h(
      "p",
      "There is no example to try, as this service may not read it from the Hugging Face Hub. ",
      "Its operator can add ",
      h("code", "hf://"),
      " to ",
      h("code", "WEIGHBRIDGE_ALLOW"),
      ".",
    ),
    startButton(access, "Convert a model of your own", "#/new"),
  ];
  return h(
    "section.card.welcome",
    h("h2", "No jobs yet"),
    h(
      "p.muted",
      "A job converts a checkpoint, runs it beside the original, and publishes it only if it passes.",
    ),
    example || withoutHub,
  );
}
