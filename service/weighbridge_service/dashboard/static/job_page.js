import { asCurl, call, jobRoute, newKey, poll, READ_ONLY, serviceUrl } from "./api.js";
import { fill, h, patch } from "./dom.js";
import { eventLog, stageTimeline } from "./events.js";
import { filesView } from "./files.js";
import { count } from "./format.js";
import { jobHeading, jobTitle, verdictBanner } from "./job_heading.js";
import { setQuery } from "./place.js";
import { Meter } from "./progress.js";
import { reportTiles, reportView } from "./report_view.js";
import { requestView, withoutBlanks } from "./request_view.js";
import { tensorTable } from "./tensor_table.js";
import { copyButton, notice, problem, snippet } from "./widgets.js";

const EVENTS_PER_PAGE = 1000;

export async function jobPage({ root, signal, query, setTitle }, id) {
  const [heading, actions, messages] = [h("div"), h("div.actions"), h("div.messages")];
  const [state, body] = [h("div", { "aria-live": "polite" }), h("div.stack")];
  const [meter, events] = [new Meter(), []];
  let access;

  await poll(signal, 1, async () => {
    access ??= await call("access");
    const job = await call(jobRoute(id));
    await fetchEvents(id, events);
    const report = await fetchReport(job, messages);
    setTitle(`${jobTitle(job)} (${job.status})`);
    if (!heading.isConnected) {
      const reason = !access.may_write && notice(READ_ONLY);
      fill(root, h("div.heading", heading, actions), reason, messages, state, body);
    }
    patch(heading, jobHeading(job, true));
    patch(actions, jobActions(job, events, messages, access.may_write));
    if (job.finished_at) {
      if (report) fill(messages); // A refused cancel, for one, no longer matters.
      fill(state, verdictBanner(job, report));
      fill(body, report && reportTiles(report), tabs(job, report, events, query));
    } else {
      patch(
        body,
        h("div.card.padded", meter.draw(job)),
        stageTimeline(job, events),
        eventLog(events, true),
      );
    }
    return !job.finished_at;
  });
}

async function fetchEvents(id, events) {
  for (let page; !page || page.length === EVENTS_PER_PAGE; events.push(...page)) {
    const route = `${jobRoute(id, "events")}?after=${events.at(-1)?.number ?? 0}&limit=${EVENTS_PER_PAGE}`;
    page = (await call(route)).events;
  }
}

async function fetchReport(job, messages) {
  if (!["succeeded", "rejected"].includes(job.status)) return null;
  try {
    return await call(jobRoute(job.id, "report"), { slow: true });
  } catch (error) {
    if (error.isOutage) throw error;
    fill(messages, problem(error.message));
    return null;
  }
}

/** Runs a button's work, once at a time, and shows what stopped it. */
function attempt(messages, work) {
  let isBusy = false;
  return async () => {
    if (isBusy) return;
    isBusy = true;
    fill(messages);
    await work().catch((error) => fill(messages, problem(error.message)));
    isBusy = false;
  };
}

function jobActions(job, events, messages, mayWrite) {
  const key = newKey();
  const cancel = attempt(messages, async () => {
    if (confirm("Cancel this job? What it has written is removed.")) {
      await call(jobRoute(job.id, "cancel"), { method: "POST" });
    }
  });
  const retry = attempt(messages, async () => {
    location.hash = `#/jobs/${(await call(jobRoute(job.id, "retry"), { method: "POST", key })).id}`;
  });
  const isCancelling = events.some((event) => event.type === "cancel_requested");
  return [
    copyButton("Copy as curl", asCurl(withoutBlanks(job.request))),
    mayWrite
      ? h("a.button", { href: `#/new?from=${job.id}` }, "Edit as new job")
      : h("button", { disabled: true }, "Edit as new job"),
    !job.finished_at &&
      h(
        "button.danger",
        { onclick: cancel, disabled: isCancelling || !mayWrite },
        isCancelling ? "Cancelling…" : "Cancel",
      ),
    job.finished_at &&
      job.status !== "succeeded" &&
      h("button", { onclick: retry, disabled: !mayWrite }, "Retry"),
  ];
}

function tabs(job, report, events, query) {
  const tensors = report?.tensors.length > 0 && tensorTable(report, query, setQuery);
  function findTensors(text) {
    open("tensors");
    tensors.search(text);
  }
  const panels = Object.entries({
    report: report && [
      "Report",
      null,
      () => [reportView(report, tensors && findTensors), saving(job)],
    ],
    tensors: tensors && ["Tensors", report.tensors.length, () => tensors.node],
    files: job.output && ["Files", job.output.files.length, () => filesView(job, report)],
    events: ["Events", events.length, () => [stageTimeline(job, events), eventLog(events, false)]],
    request: ["Request", null, () => requestView(job)],
  }).filter(([, panel]) => panel);

  const panel = h("div.stack");
  const buttons = panels.map(([name, [title, number]]) =>
    h(
      "button",
      { type: "button", onclick: () => open(name) },
      title,
      number && h("span.count", count(number)),
    ),
  );
  function open(wanted) {
    const chosen = Math.max(
      0,
      panels.findIndex(([name]) => name === wanted),
    );
    const [name, [, , draw]] = panels[chosen];
    buttons.forEach((button, index) => (button.ariaCurrent = index === chosen ? "true" : null));
    fill(panel, draw());
    if (wanted && panel.isConnected) setQuery({ tab: name });
  }
  open(query.get("tab"));
  return [h("nav.tabs", { "aria-label": "Parts of the job" }, buttons), panel];
}

function saving(job) {
  const command = `weighbridge status ${job.id} --url ${serviceUrl()} --report report.html`;
  return snippet("Save this report as one file: .html, .md or .json", command);
}
