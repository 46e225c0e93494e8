import { fill, h } from "./dom.js";
import { fixed, plural } from "./format.js";
import { flaggedTensors } from "./heat_map.js";
import { badge, card, empty, paged, path, table } from "./widgets.js";

const byName = new Intl.Collator("en", { numeric: true });
const decibels = (field) => (tensor) => (tensor.exact ? 1e9 : (tensor[field] ?? -1e9));
const rising = (rank) => (a, b) => rank(a) - rank(b);
const ORDERS = {
  Tensor: (a, b) => byName.compare(a.name, b.name),
  "SQNR (dB)": rising(decibels("sqnr_db")),
  "Worst row (dB)": rising(decibels("row_sqnr_db")),
  Gain: rising((tensor) => -Math.abs((tensor.gain ?? 1) - 1)),
};

/** Returns the `node`, and `search(text)`, which fills its search box. */
export function tensorTable({ tensors, findings }) {
  const flags = flaggedTensors(findings);
  const [body, tally] = [h("div"), h("span.muted", { role: "status" })];
  const sorted = {};
  const input = h("input", {
    type: "search",
    placeholder: "Search, such as layers.3.*_proj",
    "aria-label": "Search tensors",
    oninput: show,
  });
  const order = h(
    "select",
    { onchange: show },
    Object.keys(ORDERS).map((name) => h("option", name)),
  );
  order.value = "SQNR (dB)";
  const columns = [
    {
      title: "Tensor",
      cell: ({ name }) => [path(name), flags.has(name) && ["\u2002", badge(flags.get(name))]],
    },
    { title: "Shape", cell: (tensor) => tensor.shape.join(" × ") },
    { title: "Encoding", cell: (tensor) => tensor.encoding },
    {
      title: "SQNR (dB)",
      cell: (tensor) => (tensor.exact ? "exact" : fixed(tensor.sqnr_db, 2)),
      numeric: true,
    },
    { title: "Worst row (dB)", cell: (tensor) => fixed(tensor.row_sqnr_db, 2), numeric: true },
    { title: "Gain", cell: (tensor) => fixed(tensor.gain, 4), numeric: true },
  ];

  function show() {
    const parts = input.value.trim().toLowerCase().split("*");
    sorted[order.value] ??= tensors.toSorted(ORDERS[order.value]);
    const found = sorted[order.value].filter((t) =>
      holdsInOrder(`${t.name} ${t.encoding}`.toLowerCase(), parts),
    );
    fill(tally, plural(found.length, "tensor"));
    fill(
      body,
      found.length ? paged(found, (rows) => table(columns, rows), 25) : empty("No tensor matches."),
    );
  }

  function search(text) {
    input.value = text;
    show();
    input.focus();
  }

  show();
  const tools = h("div.toolbar", input, tally, h("label", "Sort by ", order));
  return { node: card("Tensors", null, tools, body), search };
}

function holdsInOrder(text, parts) {
  let from = 0;
  return parts.every((part) => {
    const at = text.indexOf(part, from);
    from = at + part.length;
    return at >= 0;
  });
}
