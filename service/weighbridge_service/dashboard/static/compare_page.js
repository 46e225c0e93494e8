import { call, poll, serviceUrl } from "./api.js";
import { comparisonView } from "./comparison_view.js";
import { fill, h } from "./dom.js";
import { shellWord } from "./format.js";
import { card, copyButton, empty, snippet } from "./widgets.js";

export async function comparePage({ root, signal, query, setTitle }) {
  const ids = [...new Set(query.getAll("job"))];
  setTitle("Comparison");
  if (ids.length < 2) {
    const advice = empty("Tick two or more in ", h("a", { href: "#/" }, "the list of jobs"), ".");
    return fill(root, h("h1", "Comparison"), card("Nothing to compare", null, advice));
  }
  await poll(signal, 0, async () => {
    const asked = new URLSearchParams(ids.map((id) => ["job", id]));
    const comparison = await call(`comparison?${asked}`, { slow: true });
    const words = [...ids, "--url", serviceUrl(), "--report", "comparison.html"].map(shellWord);
    fill(
      root,
      h(
        "div.heading",
        h("h1", `Comparison of ${ids.length} results`),
        h("div.actions", copyButton("Copy the link", location.href)),
      ),
      comparisonView(comparison, ({ name }) => `#/jobs/${name}`),
      snippet("Save this as one file: .html, .md or .json", `weighbridge compare ${words.join(" ")}`),
    );
    return false;
  });
}
