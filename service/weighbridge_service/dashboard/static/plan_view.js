import { h } from "./dom.js";
import { findingList } from "./findings.js";
import { bytes, count, percent, plural, sizeChange } from "./format.js";
import { runtimeList } from "./runtimes.js";
import { facts, paged, path, table } from "./widgets.js";

const COLUMNS = [
  { title: "Action", cell: ([first]) => h("strong", first.action) },
  {
    title: "Why",
    cell: ([first]) => [first.reason, h("div.muted.small", "such as ", path(first.name))],
  },
  { title: "Tensors", cell: (group) => count(group.length), numeric: true },
];

export function planView(plan) {
  const { source_bytes: before, output_bytes: after } = plan;
  const groups = [
    ...Map.groupBy(plan.tensors, ({ action, reason }) => `${action} ${reason}`).values(),
  ];
  const output = after !== null && [h("strong", bytes(after)), `, ${sizeChange(before, after)}`];
  return [
    h(
      "div.padded",
      facts([
        ["Source", [path(plan.source), h("div.muted", `${bytes(before)}, ${plan.source_format}`)]],
        [
          "Output",
          output
            ? [output, `, in ${plural(plan.files.length, "weight file")}`]
            : "None; it only validates",
        ],
        [
          "Quantized",
          plan.quantized_share > 0 && `${percent(plan.quantized_share)} of the source's bytes`,
        ],
        ["Tensor parallel", plan.tensor_parallel_sizes?.join(", ")],
      ]),
    ),
    plan.findings.length > 0 && findingList(plan.findings),
    plan.runtimes.length > 0 && runtimeList(plan.runtimes, true),
    groups.length > 0 &&
      paged(
        groups.sort((a, b) => b.length - a.length),
        (rows) => table(COLUMNS, rows),
        10,
      ),
  ];
}
