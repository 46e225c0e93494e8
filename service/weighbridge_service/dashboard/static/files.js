// A job's published files, each with a link that works without the token's header.

import { call, jobRoute, serviceUrl } from "./api.js";
import { fill, h } from "./dom.js";
import { fileTable, loadingSnippets } from "./output_view.js";
import { problem, snippet } from "./widgets.js";

export function filesView(job, report) {
  const message = h("div.messages");

  async function download({ name }) {
    fill(message);
    try {
      // A link that fails does so out of the page's sight, so the file is looked for first.
      const path = name.split("/").map(encodeURIComponent);
      await call(jobRoute(job.id, "files", ...path), { method: "HEAD" });
      const { files } = await call(`${jobRoute(job.id, "downloads")}?expires_in=300`);
      const { url } = files.find((file) => file.name === name);
      h("a", {
        href: url.replace(/^\//, ""),
        download: "",
        target: "_blank",
        rel: "noopener",
      }).click();
    } catch (error) {
      const gone = `${name} has been removed or changed in ${job.output.uri}. Run the job again.`;
      fill(message, problem(error.status === 410 ? gone : error.message));
      message.scrollIntoView({ block: "nearest" });
    }
  }

  return [
    loadingSnippets(job, report),
    message,
    fileTable(job.output, download),
    snippet(
      "Fetch every file, and check its hash",
      `weighbridge download ${job.id} model --url ${serviceUrl()}`,
    ),
  ];
}
