// The page of a saved HTML comparison. Its data is in the file, and it calls no service.

import { comparisonView } from "./comparison_view.js";
import { fill, h } from "./dom.js";

const comparison = JSON.parse(document.getElementById("data").textContent);
const title = h("h1", `Comparison of ${comparison.results.length} results`);

fill(
  document.querySelector("main"),
  h("div.page", h("div", h("p.muted", "Weighbridge"), title), comparisonView(comparison)),
);
