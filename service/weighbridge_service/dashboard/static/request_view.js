import { h } from "./dom.js";
import { moment } from "./format.js";
import { card, facts, path, snippet } from "./widgets.js";

/** The request without the fields that say nothing. An empty list does: `prompts: []` is none. */
export function withoutBlanks(fields) {
  const isSection = (value) => value?.constructor === Object;
  const kept = Object.entries(fields)
    .map(([name, value]) => [name, isSection(value) ? withoutBlanks(value) : value])
    .filter(([, value]) => value !== null && !(isSection(value) && !Object.keys(value).length));
  return Object.fromEntries(kept);
}

export function requestView({ request, output, ...job }) {
  const { source, adapter, reference } = request;
  const places = { Source: source, Adapter: adapter, Reference: reference, Result: output?.uri };
  const times = { Created: job.created_at, Started: job.started_at, Finished: job.finished_at };
  const shown = (named, draw) =>
    Object.entries(named).map(([name, value]) => [name, value && draw(value)]);
  return card(
    "Request",
    null,
    h(
      "div.padded.stack",
      facts([...shown(places, path), ...shown(times, moment)]),
      snippet("As a job file", JSON.stringify(withoutBlanks(request), null, 2)),
    ),
  );
}
