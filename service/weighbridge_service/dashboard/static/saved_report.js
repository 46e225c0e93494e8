// The page of a saved HTML report. Its data is in the file, and it calls no service.

import { fill, h } from "./dom.js";
import { jobHeading, jobTitle, verdictBanner } from "./job_heading.js";
import { fileTable, loadingSnippets } from "./output_view.js";
import { reportTiles, reportView } from "./report_view.js";
import { requestView } from "./request_view.js";
import { tensorTable } from "./tensor_table.js";

const { job, report } = JSON.parse(document.getElementById("data").textContent);
const tensors = report.tensors.length > 0 && tensorTable(report);

document.title = `${jobTitle(job)} · Weighbridge report`;
fill(
  document.querySelector("main"),
  h(
    "div.page",
    h("div", h("p.muted", "Weighbridge report"), jobHeading(job, false)),
    verdictBanner(job, report),
    reportTiles(report),
    reportView(report, tensors.search),
    tensors.node,
    job.output && [fileTable(job.output), loadingSnippets(job, report)],
    requestView(job),
  ),
);
