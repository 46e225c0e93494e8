import { call, poll } from "./api.js";
import { h, patch } from "./dom.js";
import { count, duration, plural, secondsBetween } from "./format.js";
import { stageName } from "./progress.js";
import { card, empty, table, tile } from "./widgets.js";

const COLUMNS = [
  { title: "Worker", cell: (worker) => h("code", worker.id) },
  { title: "Queues", cell: (worker) => worker.queues.join(", ") },
  {
    title: "Working on",
    cell: ({ running }) => (running.length ? running.map(unit) : h("span.muted", "Idle")),
  },
  {
    title: "Slots in use",
    cell: (worker) => `${worker.running.length} of ${worker.slots}`,
    numeric: true,
  },
  { title: "Version", cell: (worker) => worker.version, numeric: true },
  {
    title: "Last seen",
    cell: (worker) => `${duration(secondsBetween(worker.seen_at))} ago`,
    numeric: true,
  },
];

export async function workersPage({ root, signal, setTitle }) {
  setTitle("Workers");
  await poll(signal, 2, async () => {
    const { workers, queues } = await call("workers");
    const nobody = empty(
      "No worker is alive, so jobs wait. Start one with ",
      h("code", "weighbridge worker"),
      ".",
    );
    patch(
      root,
      h("h1", "Workers"),
      h("dl.tiles", queues.map(queueTile)),
      card(
        plural(workers.length, "live worker"),
        "A job is split into units, such as one for each shard. A slot runs one unit at a time.",
        workers.length ? table(COLUMNS, workers) : nobody,
      ),
    );
  });
}

function queueTile({ name, waiting, running, slots }) {
  const note = slots ? `${running} running, on ${plural(slots, "slot")}` : "No worker serves it";
  return tile(`${name} queue`, `${count(waiting)} waiting`, note);
}

function unit({ job_id: id, stage, started_at: since }) {
  const link = h("a", { href: `#/jobs/${id}` }, stageName(stage));
  return h("div", link, h("span.muted", ` for ${duration(secondsBetween(since))}`));
}
