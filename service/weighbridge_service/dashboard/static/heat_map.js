// Weight error by layer and module. A cell shows the worst of the tensors that fall in it, such as
// all of a layer's experts, so the picture keeps its size and one bad tensor is never averaged away.

import { fill, h } from "./dom.js";
import { count, fixed, plural } from "./format.js";
import { card } from "./widgets.js";

const MAX_STACKS = 6;
const MAX_ROWS = 32;
const MAX_COLUMNS = 128;
const MIN_SPAN_DB = 2; // so that noise among healthy tensors does not look like a fault
const UNSTACKED = "outside the layers";
const GRAVITY = { warn: 1, fail: 2 };

export function heatMap({ tensors, findings }, onFindTensors) {
  const note =
    "Signal to noise (SQNR) of the worst tensor in each cell, leaving out exact ones. An even colour means that none stands out.";
  return mapOf("Weight error by layer and module", note, tensors, findings, onFindTensors);
}

export function outputErrorMap({ calibration, findings }, onFindTensors) {
  const measured = (calibration?.layers ?? []).filter((layer) => layer.output_error > 0);
  if (!measured.length) return null;
  const layers = measured.map(({ name, output_error: error }) => ({
    name,
    sqnr_db: -20 * Math.log10(error),
  }));
  const { rounding, tokens, sampled } = calibration;
  const fewest = calibration.layers.reduce((least, layer) => Math.min(least, layer.tokens), tokens);
  const note = [
    `Signal to noise of each layer's output after ${rounding} rounding, on ${plural(tokens, "token")}`,
    sampled ? " that the model wrote itself." : " of your text.",
    fewest < tokens ? ` The layer that the fewest reached had ${count(fewest)}.` : "",
    " This rounding may give up weight error for it.",
  ].join("");
  return mapOf("Output error by layer and module", note, layers, findings, onFindTensors);
}

function mapOf(title, note, tensors, findings, onFindTensors) {
  const flags = flaggedTensors(findings);
  const entries = tensors.filter((tensor) => !tensor.exact).map((tensor) => locate(tensor, flags));
  if (!entries.length) return null;
  // Flagged tensors have colours of their own, and would flatten the scale for all others.
  const unflagged = entries.filter((entry) => !entry.flag && Number.isFinite(entry.sqnr));
  const figures = Float64Array.from(unflagged, (entry) => entry.sqnr).sort();
  const high = figures[Math.floor(0.95 * figures.length)] ?? MIN_SPAN_DB;
  const low = Math.min(figures[0] ?? 0, high - MIN_SPAN_DB);
  const heat = ({ sqnr }) => Math.min(1, Math.max(0, (high - sqnr) / (high - low)));

  const readout = h("p.readout.small", "Worst: ", describe(worstOf(entries)));
  const stacks = worstGroups(entries, (entry) => entry.stack, MAX_STACKS);
  const grids = stacks.map(([stack, own]) => grid(stack, own, heat, readout, onFindTensors));
  const legend = h(
    "div.legend.small.muted",
    figures.length > 0 &&
      h("span", `${fixed(high, 1)} dB`, h("span.ramp"), `${fixed(low, 1)} dB: more error`),
    ["warn", "fail"].map(
      (flag) =>
        entries.some((e) => e.flag === flag) && h("span", h(`span.cell.${flag}`), `${flag}s`),
    ),
  );
  return card(title, note, h("div.padded.stack", grids, h("div.spread", readout, legend)));
}

/** Each tensor's gravest finding, if that is a warning or a failure. */
export function flaggedTensors(findings) {
  const grave = findings.filter((finding) => finding.tensor && finding.severity in GRAVITY);
  return new Map(grave.reverse().map((finding) => [finding.tensor, finding.severity]));
}

/** `model.layers.3.mlp.experts.7.up.weight` is `mlp.experts.*.up` in layer 3 of `model.layers`. */
function locate({ name, sqnr_db: sqnr }, flags) {
  const [, stack, layer, rest] = name.match(/^(.*?)\.(\d{1,6})\.(.*)$/s) ?? [
    name,
    UNSTACKED,
    0,
    name,
  ];
  const module = rest.replace(/\.weight$/, "").replace(/(?<=^|\.)\d+(?=\.|$)/g, "*");
  return {
    name,
    stack,
    layer: Number(layer),
    module,
    sqnr: sqnr ?? -Infinity,
    flag: flags.get(name),
  };
}

const worseFirst = (a, b) =>
  (GRAVITY[b.flag] ?? 0) - (GRAVITY[a.flag] ?? 0) || a.sqnr - b.sqnr || 0;
const worstOf = (entries) =>
  entries.reduce((worst, entry) => (worseFirst(entry, worst) < 0 ? entry : worst));

function worstGroups(entries, keyOf, limit) {
  const groups = [...Map.groupBy(entries, keyOf)].map(([key, own]) => [key, own, worstOf(own)]);
  const kept = groups.sort((a, b) => worseFirst(a[2], b[2])).slice(0, limit);
  return kept.sort(([a], [b]) => (a === UNSTACKED) - (b === UNSTACKED) || a.localeCompare(b));
}

function describe({ name, sqnr }, among = 1) {
  const figure = Number.isFinite(sqnr) ? `${fixed(sqnr, 1)} dB` : "no finite SQNR";
  return [h("code", name), `, ${figure}`, among > 1 && `, the worst of ${plural(among, "tensor")}`];
}

function grid(stack, entries, heat, readout, onFindTensors) {
  const layers = 1 + entries.reduce((last, entry) => Math.max(last, entry.layer), 0);
  const step = Math.ceil(layers / MAX_COLUMNS);
  const columns = Array.from({ length: Math.ceil(layers / step) }, (_, column) => column);
  const rows = worstGroups(entries, (entry) => entry.module, MAX_ROWS);
  const hidden = new Set(entries.map((entry) => entry.module)).size - rows.length;

  function cell(own) {
    if (!own) return h("span.cell.blank");
    const worst = worstOf(own);
    return h(worst.flag ? `span.cell.${worst.flag}` : "span.cell", {
      style: { "--heat": `${Math.round(100 * heat(worst))}%` },
      onpointerenter: () => fill(readout, describe(worst, own.length)),
      onclick: () => onFindTensors(worst.name),
    });
  }

  function row([module, own, worst]) {
    const byColumn = Map.groupBy(own, (entry) => Math.floor(entry.layer / step));
    const summary = `Worst in layer ${worst.layer}, at ${fixed(worst.sqnr, 1)} dB`;
    const pattern = stack === UNSTACKED ? module : `${stack}.*.${module}`;
    return [
      h(
        "button.link",
        { type: "button", onclick: () => onFindTensors(pattern) },
        h("code", module),
      ),
      h(
        "div.cells",
        { role: "img", "aria-label": summary },
        columns.map((column) => cell(byColumn.get(column))),
      ),
    ];
  }

  return h(
    "div.heat",
    { style: { "--columns": columns.length } },
    rows.map(row),
    h("span.muted.small", stack, hidden > 0 && `, and ${plural(hidden, "better module")}`),
    stack !== UNSTACKED && layerAxis(columns.map((column) => column * step)),
  );
}

export function layerAxis(layers) {
  const every =
    [1, 2, 5, 10, 20, 50].find((gap) => layers.length / gap <= 10) ?? Math.ceil(layers.length / 10);
  const tick = (layer, index) => h("span", index % every === 0 && String(layer));
  return h("div.axis.muted.small", { "aria-hidden": "true" }, layers.map(tick));
}
