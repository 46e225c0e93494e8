import { h } from "./dom.js";
import { duration, plural, secondsBetween } from "./format.js";
import { stageName } from "./progress.js";
import { card, paged, table } from "./widgets.js";

const LIVE_EVENTS = 12;

const COLUMNS = [
  {
    title: "Time",
    cell: ({ at }) =>
      h("time", { title: at }, new Date(at).toLocaleTimeString([], { hour12: false })),
  },
  { title: "Event", cell: ({ code, message }) => h(code ? "span.bad-text" : "span", message) },
  { title: "Attempt", cell: ({ attempt }) => attempt, numeric: true },
  { title: "Worker", cell: ({ worker }) => worker && h("code.muted", worker), numeric: true },
];

export function eventLog(events, isLive) {
  if (!isLive)
    return card(
      "Events",
      null,
      h(
        "div.events",
        paged(events, (rows) => table(COLUMNS, rows)),
      ),
    );
  const latest = events.slice(-LIVE_EVENTS).reverse();
  return card("Latest events", "The newest first.", h("div.events", table(COLUMNS, latest)));
}

/** A bar for each stage, from the start of its first unit to the end of its last. */
export function stageTimeline(job, events) {
  const stages = Map.groupBy(
    events.filter((event) => event.stage),
    (event) => event.stage,
  );
  if (!stages.size) return null;
  const start = events[0].at;
  const whole = Math.max(
    secondsBetween(start, job.finished_at),
    secondsBetween(start, events.at(-1).at),
    0.001,
  );

  function row([stage, own]) {
    const isRunning = !job.finished_at && job.progress.stage === stage;
    const from = secondsBetween(start, own[0].at);
    const length = isRunning ? whole - from : secondsBetween(own[0].at, own.at(-1).at);
    const ending =
      { unit_failed: "bad", unit_stopped: "idle" }[own.at(-1).type] ??
      (stage === "abandon" ? "idle" : "good");
    const style = { left: `${(100 * from) / whole}%`, width: `${(100 * length) / whole}%` };
    const units = new Set(own.map((event) => event.unit)).size;
    return h(
      "li",
      h("span", stageName(stage), units > 1 && h("span.muted.small", ` ${plural(units, "unit")}`)),
      h("span.track", h(`span.bar.${isRunning ? "busy" : ending}`, { style })),
      h("span.muted.numeric", duration(length)),
    );
  }
  return card("Stages", null, h("ol.timeline", [...stages].map(row)));
}
