// A report, the same on a job's page and in a saved file.

import { h } from "./dom.js";
import { driftChart } from "./drift_chart.js";
import { findingList } from "./findings.js";
import { bytes, count, figure, fixed, percent, plural, sizeChange } from "./format.js";
import { heatMap } from "./heat_map.js";
import { samplesView } from "./samples.js";
import { badge, card, path, table, tile } from "./widgets.js";

const decibels = (value) => `${fixed(value, 1)} dB`;
const GATES = {
  min_sqnr_db: ["Weight signal to noise", decibels],
  min_row_sqnr_db: ["Worst row's signal to noise", decibels],
  max_gain_error: ["Error in the weights' scale", (value) => figure(value, 3)],
  max_kl_mean: ["KL divergence of predictions", (value) => figure(value, 3)],
  max_perplexity_ratio: ["Perplexity ratio", (value) => figure(value)],
  min_top1_agreement: ["Same next token", (value) => percent(value, 1)],
};

export function reportTiles({ source_bytes: before, output_bytes: after, tensors, generation }) {
  const lowest = tensors.reduce(
    (least, tensor) => Math.min(least, tensor.sqnr_db ?? Infinity),
    Infinity,
  );
  const exact = tensors.filter((tensor) => tensor.exact).length;
  const tally = `${plural(tensors.length, "tensor")}, ${count(exact)} exact`;
  return h(
    "dl.tiles",
    tile(
      "Size",
      bytes(after ?? before),
      after !== null &&
        `${sizeChange(before, after)}, from ${bytes(before).replace(" ", "\u00a0")}`,
    ),
    lowest < Infinity && tile("Lowest SQNR", decibels(lowest), tally),
    exact > 0 && exact === tensors.length && tile("Weights", "Exact", tally),
    generation && generationTiles(generation),
  );
}

function generationTiles(generation) {
  const { kl_mean: kl, kl_standard_error: spread, top1_agreement: agreement, tokens } = generation;
  const [perplexity, scored] = [
    figure(generation.candidate_perplexity),
    `over ${plural(tokens, "token")}`,
  ];
  if (agreement === null) return tile("Perplexity", perplexity, scored);
  return [
    tile("KL divergence", figure(kl, 3), `± ${figure(spread, 2)} nats per token`),
    tile("Perplexity", perplexity, `the reference has ${figure(generation.reference_perplexity)}`),
    tile("Same next token", percent(agreement, 1), scored),
  ];
}

/** `onFindTensors(text)` shows the tensors of that name, if there is a table of them. */
export function reportView(report, onFindTensors) {
  const { findings, gates, generation } = report;
  const found = findings.length > 0 && card("Findings", null, findingList(findings, onFindTensors));
  const areGrave = findings.some((finding) => finding.severity !== "info");
  return [
    areGrave && found,
    gates.length > 0 && card("Gates", null, gateTable(gates)),
    !areGrave && found,
    heatMap(report, onFindTensors),
    generation?.drift.length > 0 && driftChart(generation.drift),
    generation?.samples.length > 0 && samplesView(generation.samples),
    h("p.muted.small", report.scope),
  ];
}

function gateTable(gates) {
  const shown = (gate, value) => (GATES[gate.name]?.[1] ?? figure)(value);
  const side = (gate) => (gate.name.startsWith("min_") ? "below" : "above");
  const limit = (gate, value) =>
    value === null ? h("span.muted", "never") : `${side(gate)} ${shown(gate, value)}`;
  const value = (gate) =>
    gate.value === null
      ? gate.verdict === "pass"
        ? "exact"
        : "not finite"
      : shown(gate, gate.value);
  const columns = [
    { title: "Gate", cell: ({ name }) => [GATES[name]?.[0], " ", h("code.muted", name)] },
    { title: "Verdict", cell: (gate) => badge(gate.verdict) },
    { title: "Value", cell: (gate) => h("strong", value(gate)), numeric: true },
    {
      title: "Warns",
      cell: (gate) => gate.warn_at !== gate.fail_at && limit(gate, gate.warn_at),
      numeric: true,
    },
    { title: "Fails", cell: (gate) => limit(gate, gate.fail_at), numeric: true },
    { title: "Worst tensor", cell: (gate) => gate.tensor && path(gate.tensor) },
  ];
  return table(columns, gates);
}
