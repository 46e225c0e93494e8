// A report, the same on a job's page and in a saved file.

import { h } from "./dom.js";
import { driftChart } from "./drift_chart.js";
import { findingList } from "./findings.js";
import { bytes, count, figure, fixed, percent, plural, sizeChange } from "./format.js";
import { heatMap, outputErrorMap } from "./heat_map.js";
import { mixView } from "./mix_view.js";
import { runtimeList } from "./runtimes.js";
import { samplesView } from "./samples.js";
import { badge, card, path, table, tile } from "./widgets.js";

const decibels = (value) => `${fixed(value, 1)} dB`;
// Each gate has a title, a format for its values, and the side of its limit on which it fails.
const GATES = {
  min_sqnr_db: ["Weight signal to noise", decibels, "below"],
  min_row_sqnr_db: ["Worst row's signal to noise", decibels, "below"],
  max_gain_error: ["Error in the weights' scale", (value) => figure(value, 3), "above"],
  max_kl_mean: ["KL divergence of predictions", (value) => figure(value, 3), "above"],
  max_perplexity_ratio: ["Perplexity ratio", (value) => figure(value), "above"],
  min_top1_agreement: ["Same next token", (value) => percent(value, 1), "below"],
  min_cosine: ["Cosine between the outputs", (value) => fixed(value, 4), "below"],
};
const CHECKS = {
  structure: "Structure",
  weights: "Weights",
  config: "Config",
  tokenizer: "Tokenizer",
  side_files: "Side files",
  loading: "Loading",
  model: "Running model",
};

export function reportTiles(report) {
  const { source_bytes: before, output_bytes: after, tensors, generation, outputs } = report;
  const { with_rounded_inputs: rounded, without_adapter: base } = report;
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
    rounded &&
      tile("KL with rounded inputs", figure(rounded.kl_mean, 3), "on GPUs where they are rounded"),
    base && tile("KL of the base model", figure(base.kl_mean, 3), "without the adapter"),
    outputs && outputTiles(outputs),
  );
}

function outputTiles({ kind, inputs, cosine_mean: mean, cosine_min: least }) {
  const compared = `${kind.replace("_", " ")}, over ${plural(inputs, "input")}`;
  if (mean === null) return tile("Outputs", "Not compared", compared);
  return [
    tile("Mean cosine", fixed(mean, 4), compared),
    tile("Lowest cosine", fixed(least, 4), "on the worst input"),
  ];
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
  const { checks, findings, gates, generation, runtimes } = report;
  const found = findings.length > 0 && card("Findings", null, findingList(findings, onFindTensors));
  const areGrave = findings.some((finding) => finding.severity !== "info");
  return [
    areGrave && found,
    checks.length > 0 && card("Checks", null, checkTable(checks)),
    gates.length > 0 && card("Gates", null, gateTable(gates)),
    runtimes.length > 0 &&
      card(
        "Runtimes",
        "Tested: its loader was run on a tiny model like this. Read: we go by its source.",
        runtimeList(runtimes, report.verdict !== "fail"),
      ),
    !areGrave && found,
    mixView(report),
    outputErrorMap(report, onFindTensors),
    heatMap(report, onFindTensors),
    generation?.drift.length > 0 && driftChart(generation.drift),
    generation?.samples.length > 0 && samplesView(generation.samples),
    h("p.muted.small", report.scope),
  ];
}

function checkTable(checks) {
  const columns = [
    { title: "Check", cell: ({ name }) => h("span.unbroken", CHECKS[name] ?? name) },
    { title: "Status", cell: ({ status }) => badge(status.replace("_", " ")) },
    { title: "Reason", cell: ({ reason }) => reason },
  ];
  return table(columns, checks);
}

function gateTable(gates) {
  const shown = (gate, value) => (GATES[gate.name]?.[1] ?? figure)(value);
  const side = (gate) => GATES[gate.name]?.[2] ?? "past";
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
