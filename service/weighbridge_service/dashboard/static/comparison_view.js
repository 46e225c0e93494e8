// A comparison, the same in the dashboard and in a saved file. The service does the ranking.

import { numberOf, sizePlot } from "./comparison_plot.js";
import { fill, h } from "./dom.js";
import { bytes, figure, fixed, percent } from "./format.js";
import { layerAxis } from "./heat_map.js";
import { continuation } from "./samples.js";
import { badge, card, snippet, table } from "./widgets.js";

const STANDINGS = {
  best: ["good", "Best for its size"],
  beaten: ["idle", "Beaten"],
  failed: ["bad", "Failed"],
  unmeasured: ["idle", "Not ranked"],
  not_comparable: ["warn", "Not comparable"],
};

const note = (...text) => h("div.muted.small", text);
const numbers = (list) => list.map((number) => `[${number}]`).join(" ");
const few = (list) => (list.length > 3 ? `${list.length} others` : numbers(list));

/** `linkTo(result)` gives the address of a result's own page, if it has one. */
export function comparisonView({ results, summary }, linkTo) {
  const apart = results.filter((result) => result.request_to_compare);
  const drift = ({ relative_error: error }) => error;
  const noise = ({ sqnr_db: decibels }) => 10 ** (-decibels / 20);
  return [
    card("The choice", null, h("ul.padded.choice", summary.map((line) => sentence(line, results)))),
    sizePlot(results),
    card(
      "Results",
      "Two figures tie when they differ by no more than their errors together.",
      h("div.compared", table(columns(linkTo), results)),
    ),
    apart.map(({ number, request_to_compare: request }) =>
      snippet(`This job measures [${number}] so that it is ranked`, JSON.stringify(request, null, 2)),
    ),
    byLayer("Error of each layer's output", results, "drift", drift),
    byLayer("Error of each layer's worst tensor", results, "noise", noise),
    samples(results),
  ];
}

/** Writes out the results that a sentence names by their numbers, where they are few. */
function sentence(line, results) {
  const parts = line.split(/\[(\d+)\]/);
  const named = (result) => [numberOf(result), parts.length < 6 && h("strong", ` ${result.title}`)];
  return h(
    "li",
    parts.map((part, place) => (place % 2 ? named(results[part - 1]) : part)),
  );
}

function columns(linkTo) {
  const measured = (name, error, show, showError = show) =>
    function cell(result) {
      const tied = result.ties[name];
      return (
        result[name] !== null && [
          h("span.unbroken", show(result[name])),
          result[error] > 0 && note(`± ${showError(result[error])}`),
          tied.length > 0 && h("div.muted.small.ties", { title: numbers(tied) }, `tie: ${few(tied)}`),
        ]
      );
    };
  const digits = (count) => (value) => value.toPrecision(count);
  const kl = measured("kl_mean", "kl_standard_error", digits(3), digits(2));
  const cosine = ({ cosine_mean: mean }) => mean !== null && [fixed(mean, 4), note("cosine")];
  return [
    { title: "Result", cell: (result) => identity(result, linkTo?.(result)) },
    { title: "Standing", cell: standing },
    {
      title: "Size",
      cell: ({ output_bytes: size, bits_per_weight: bits }) => [
        bytes(size),
        bits && note(`${fixed(bits, 2)} bits`),
      ],
      numeric: true,
    },
    { title: "KL", cell: (result) => kl(result) || cosine(result), numeric: true },
    {
      title: "Top-1",
      cell: measured("top1_agreement", "top1_standard_error", (share) => percent(share, 1)),
      numeric: true,
    },
    {
      title: "Perplexity",
      cell: measured("perplexity", "perplexity_standard_error", (value) => fixed(value, 2)),
      numeric: true,
    },
    {
      title: "Verdict",
      cell: ({ verdict, checks_not_run: skipped }) => [
        badge(verdict ?? "not checked"),
        skipped.length > 0 && note(`not run: ${skipped.join(", ")}`),
      ],
    },
    { title: "Loads in", cell: loaders },
  ];
}

function identity(result, href) {
  const { number, title, name, options } = result;
  const shown = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const chips = Object.entries(options ?? {}).map(([option, value]) =>
    h("span.chip", `${option.replace(/^target\./, "")}=${shown(value)}`),
  );
  return h(
    "div.identity",
    { id: `result-${number}`, tabindex: -1 },
    numberOf(result),
    h(
      "div",
      href ? h("a", { href }, title) : [h("strong", name), name !== title && note(title)],
      options ? h("div.chips", chips) : note("Its request is not recorded."),
    ),
  );
}

function standing({ standing, reason, beaten_by: better }) {
  const [tone, title] = STANDINGS[standing];
  const why = better.length ? `by ${numbers(better)}` : reason.replace(title, "").replace(/^\W+/, "");
  return [h(`span.badge.${tone}`, title), why && note(why)];
}

function loaders({ runtimes }) {
  const having = (wanted) => Object.keys(runtimes).filter((name) => runtimes[name] === wanted);
  if (!Object.keys(runtimes).length) return note("not recorded");
  const wrong = having("misreads");
  return [
    h("div.small", having("loads").join(", ") || "none"),
    wrong.length > 0 && h("div.small.bad-text", `misread by ${wrong.join(", ")}`),
  ];
}

/** Draws a strip for each result, on one scale. */
function byLayer(title, results, field, errorOf) {
  const shown = results.filter((each) => each[field].length && each.standing !== "not_comparable");
  const all = shown.flatMap((result) => result[field]);
  const top = all.reduce((most, layer) => Math.max(most, errorOf(layer) ?? 0), 0);
  if (!top) return null;
  const layers = [...new Set(all.map(({ layer }) => layer))].sort((a, b) => a - b);
  const readout = h("p.readout.small", "Point at a layer for its figure.");
  const share = (error) => (error === null ? "not finite" : `${figure(100 * error, 3)}%`);

  function strip(result) {
    const errors = new Map(result[field].map((layer) => [layer.layer, errorOf(layer)]));
    const describe = (layer) => `layer ${layer}, ${share(errors.get(layer))}`;
    function cell(layer) {
      if (!errors.has(layer)) return h("span.cell.blank");
      const style = { "--heat": percent((errors.get(layer) ?? top) / top) };
      const onpointerenter = () => fill(readout, `[${result.number}] at ${describe(layer)}`);
      return h("span.cell", { style, onpointerenter });
    }
    const label = [...errors.keys()].map(describe).join("; ");
    return [
      h("div.small.clipped", numberOf(result), ` ${result.title}`),
      h("div.cells", { role: "img", "aria-label": label }, layers.map(cell)),
    ];
  }
  return card(
    title,
    null,
    h(
      "div.padded.stack",
      h(
        "div.heat",
        { style: { "--columns": layers.length } },
        shown.map(strip),
        h("span.muted.small", "layer"),
        layerAxis(layers),
      ),
      h("div.spread", readout, h("div.legend.small.muted", "0%", h("span.ramp"), share(top))),
    ),
  );
}

function samples(results) {
  const answers = results
    .filter(({ standing }) => standing !== "not_comparable")
    .flatMap((result) => result.samples.map((sample) => ({ ...sample, result })));
  const prompts = [...Map.groupBy(answers, ({ prompt }) => prompt)];
  const side = (title, text) => h("div", h("h3.clipped", title), text);
  const group = ([prompt, own], place) =>
    h(
      "details.sample",
      { open: place === 0 || results.length <= 4 },
      h("summary", h("span.prompt", prompt)),
      h(
        "div.sides",
        own[0].reference !== null && side("Reference", h("p.generated", own[0].reference)),
        own.map((each) => side([numberOf(each.result), ` ${each.result.title}`], continuation(each))),
      ),
    );
  const purpose = "Each is marked where it parts from the reference's. They are not ranked.";
  return prompts.length > 0 && card("Generations", purpose, prompts.map(group));
}
