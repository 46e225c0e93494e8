import { h } from "./dom.js";
import { bytes, duration, percent } from "./format.js";

const STAGES = {
  plan: "Planning",
  calibrate: "Calibrating",
  round: "Rounding",
  convert: "Converting",
  store: "Storing",
  check: "Checking weights",
  generate: "Running the model",
  publish: "Publishing",
  abandon: "Clearing up",
};
const WINDOW_MS = 60_000;

export const stageName = (stage) => STAGES[stage] ?? stage;

/** Draws jobs' progress, and remembers it to tell their rates. */
export class Meter {
  #histories = new Map();

  draw(job) {
    const { stage, done_bytes: done, total_bytes: total } = job.progress;
    const share = done / Math.max(total, 1);
    const name = job.status === "queued" ? "Queued" : stageName(stage);
    return h(
      "div.progress",
      h("div.spread", h("span", name), h("span.muted", percent(share))),
      h("progress", { max: 1, value: share.toFixed(3), "aria-label": name }),
      h("div.muted.small", job.waiting_for?.message ?? this.#pace(job.id, job.progress)),
    );
  }

  /** Over this stage alone: stages differ too much to share a rate. */
  #pace(id, { stage, done_bytes: done, total_bytes: total }) {
    const now = performance.now();
    const history = (this.#histories.get(id) ?? []).filter(
      (s) => s.stage === stage && now - s.at < WINDOW_MS,
    );
    this.#histories.set(id, [...history, { stage, done, at: now }]);
    const first = history[0];
    if (!first || done <= first.done) return "";
    const rate = (1000 * (done - first.done)) / (now - first.at);
    return `${bytes(rate)}/s · ${duration((total - done) / rate)} left at this rate`;
  }
}
