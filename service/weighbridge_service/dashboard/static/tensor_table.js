import { fill, h } from "./dom.js";
import { fixed, plural } from "./format.js";
import { flaggedTensors } from "./heat_map.js";
import { badge, card, empty, paged, path, table } from "./widgets.js";

const byName = new Intl.Collator("en", { numeric: true });
const decibels = (field) => (tensor) => (tensor.exact ? 1e9 : (tensor[field] ?? -1e9));
const rising = (rank) => (a, b) => rank(a) - rank(b);
const USUAL_ORDER = "SQNR (dB)";
const ORDERS = {
  Tensor: (a, b) => byName.compare(a.name, b.name),
  "SQNR (dB)": rising(decibels("sqnr_db")),
  "Worst row (dB)": rising(decibels("row_sqnr_db")),
  Gain: rising((tensor) => -Math.abs((tensor.gain ?? 1) - 1)),
};

/**
 * Returns the `node`, and `search(text)`, which fills its search box. `query` has the `search`, the
 * `sort` and the first `row` to start with, and `onChange` is told of new ones.
 */
export function tensorTable({ tensors, findings }, query = new Map(), onChange = () => {}) {
  const flags = flaggedTensors(findings);
  const [body, tally] = [h("div"), h("span.muted", { role: "status" })];
  const sorted = {};
  const input = h("input", {
    type: "search",
    placeholder: "Search, such as layers.3.*_proj",
    "aria-label": "Search tensors",
    value: query.get("search"),
    oninput: change,
  });
  const order = h(
    "select",
    { id: "tensor-order", onchange: change },
    Object.keys(ORDERS).map((name) => h("option", name)),
  );
  order.value = Object.hasOwn(ORDERS, query.get("sort")) ? query.get("sort") : USUAL_ORDER;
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

  function change() {
    show(0);
    onChange({ search: input.value, sort: order.value !== USUAL_ORDER && order.value, row: 0 });
  }

  function show(from) {
    const turning = { from, onTurn: (row) => onChange({ row }) };
    const parts = input.value.trim().toLowerCase().split("*");
    sorted[order.value] ??= tensors.toSorted(ORDERS[order.value]);
    const found = sorted[order.value].filter((t) =>
      holdsInOrder(`${t.name} ${t.encoding}`.toLowerCase(), parts),
    );
    fill(tally, plural(found.length, "tensor"));
    fill(
      body,
      found.length
        ? paged(found, (rows) => table(columns, rows), 25, turning)
        : empty("No tensor matches."),
    );
  }

  function search(text) {
    input.value = text;
    change();
    input.focus();
  }

  show(Number(query.get("row")));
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
