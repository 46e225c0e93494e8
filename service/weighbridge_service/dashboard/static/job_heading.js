// What a job is and how it came out, for the top of its page and of a saved report.

import { h } from "./dom.js";
import { duration, jobModel, moment, plural, secondsBetween, targetName } from "./format.js";
import { badge, toneOf } from "./widgets.js";

export function labelChips(labels, asLinks) {
  return Object.entries(labels).map(([name, value]) => {
    const label = `${name}=${value}`;
    return asLinks
      ? h("a.chip", { href: `#/?${new URLSearchParams({ label })}` }, label)
      : h("span.chip", label);
  });
}

export function jobTitle({ request }) {
  const name = jobModel(request);
  return request.target ? `${name} → ${targetName(request)}` : `Validation of ${name}`;
}

export function jobHeading(job, isLive) {
  return [
    h("div.title", h("h1", jobTitle(job)), badge(job.status)),
    h(
      "div.chips.muted",
      h("code", job.id),
      h("span", moment(job.created_at)),
      job.started_at && h("span", duration(secondsBetween(job.started_at, job.finished_at))),
      isLive &&
        job.retry_of &&
        h("a", { href: `#/jobs/${job.retry_of}` }, "Retry of an earlier job"),
      labelChips(job.request.labels, isLive),
    ),
  ];
}

export function verdictBanner(job, report) {
  const [headline, reason] = verdictWords(job, report);
  const tone = toneOf(job.status === "succeeded" ? job.verdict : job.status);
  return h(`div.verdict.${tone}`, h("strong", headline), h("span", reason));
}

function verdictWords(job, report) {
  const converts = Boolean(job.request.target);
  if (job.status === "cancelled")
    return ["Cancelled", "It was stopped on request, and nothing was published."];
  if (job.status === "failed")
    return ["The job could not finish", [job.error.message, " ", h("code", `(${job.error.code})`)]];
  if (job.status === "rejected")
    return [converts ? "Rejected, so nothing was published" : "Rejected", job.error.message];
  const published = converts ? ", and published" : "";
  if (!job.verdict) return ["Published without being checked", "The validation level was none."];
  const gravest = (report?.findings ?? []).filter((finding) => finding.severity === job.verdict);
  const reason = [gravest[0]?.message, gravest.length > 1 && ` (and ${gravest.length - 1} more)`];
  if (job.verdict === "fail")
    return [
      `Failed its checks${converts ? ", but published" : ""}, as they were not enforced`,
      reason,
    ];
  if (job.verdict === "warn") return [`Passed with warnings${published}`, reason];
  return [`Passed${published}`, report && passReason(report)];
}

function passReason({ gates, tensors, generation, outputs }) {
  if (!gates.length) return "No check found a fault.";
  const what = tensors.length ? plural(tensors.length, "tensor") : "the weights";
  if (outputs) return `Every gate passed, on ${what} and on ${plural(outputs.inputs, "input")} to the running model.`;
  if (!generation) return `Every gate passed, on ${what}. The model was not run.`;
  return `Every gate passed, on ${what} and on ${plural(generation.tokens, "token")} of the running model.`;
}
