// What a plan or a report says of each runtime. All of it comes from the service's table.

import { h } from "./dom.js";
import { badge, snippet } from "./widgets.js";

export const runtimeTitle = ({ name, version }) => `${name} ${version}`;

export function runtimeList(runtimes, withSnippets) {
  const item = (runtime) =>
    h(
      "li",
      badge(runtime.status),
      h(
        "div",
        h("p", h("strong", runtimeTitle(runtime)), h("span.muted", ` · ${runtime.basis}`)),
        h("p", runtime.message),
        withSnippets &&
          runtime.snippet &&
          h("details", h("summary", "Snippet"), snippet(runtime.name, runtime.snippet)),
      ),
    );
  return h("ul.findings.runtimes", { "aria-label": "Runtimes" }, runtimes.map(item));
}
