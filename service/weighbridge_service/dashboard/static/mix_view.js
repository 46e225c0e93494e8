// Which layers of a mix have 8 bits, and what other sizes would give.

import { fill, h } from "./dom.js";
import { bytes, count, figure, plural } from "./format.js";
import { layerAxis } from "./heat_map.js";
import { card } from "./widgets.js";

export function mixView({ mix, generation, output_bytes: size }) {
  if (!mix) return null;
  const high = mix.groups.filter((group) => group.high).length;
  const note = `${count(high)} of ${plural(mix.groups.length, "group")} of layers have ${mix.high}, and the others ${mix.low}.`;
  const kl = generation?.kl_mean ?? null;
  return [
    card("Layers with 8 bits", note, groupGrid(mix)),
    mix.curve.length > 1 && curveCard(mix, kl === null ? null : { output_bytes: size, kl_mean: kl }),
  ];
}

function groupGrid({ groups, low, high }) {
  const placed = groups.map((group) => {
    const [, stack, layer, module] = group.name.match(/^(.*?)\.(\d{1,6})\.(.*)$/s) ?? [];
    return { ...group, stack, layer: Number(layer ?? 0), module: module ?? group.name };
  });
  const last = placed.reduce((most, group) => Math.max(most, group.layer), 0);
  const layers = Array.from({ length: Math.min(last, groups.length) + 1 }, (_, layer) => layer);
  const readout = h("p.readout.small", "Point at a cell for its cost.");

  function cell(group) {
    if (!group) return h("span.cell.blank");
    const saving = group.kl_saved !== null && ` and save about ${figure(group.kl_saved, 2)} of KL`;
    const said = [`: ${group.high ? high : low}. 8 bits cost ${bytes(group.extra_bytes)}`, saving];
    return h("span.cell", {
      style: { "--heat": group.high ? "100%" : "0%" },
      onpointerenter: () => fill(readout, h("code", group.name), said),
    });
  }

  function row(own) {
    const byLayer = new Map(own.map((group) => [group.layer, group]));
    const chosen = own.filter((group) => group.high).map((group) => group.layer);
    const label = chosen.length ? `8 bits in layers ${chosen.join(", ")}` : "4 bits in all layers";
    const cells = layers.map((layer) => cell(byLayer.get(layer)));
    return [h("code", own[0].module), h("div.cells", { role: "img", "aria-label": label }, cells)];
  }

  const key = (heat, name) => h("span", h("span.cell", { style: { "--heat": heat } }), name);
  const rows = Map.groupBy(placed, (group) => `${group.stack} ${group.module}`).values();
  return h(
    "div.padded.stack",
    h(
      "div.heat",
      { style: { "--columns": layers.length } },
      [...rows].map(row),
      h("span.muted.small", "layer"),
      layerAxis(layers),
    ),
    h("div.spread", readout, h("div.legend.small.muted", key("0%", low), key("100%", high))),
  );
}

function curveCard({ curve, trials }, result) {
  const others = trials.filter((trial) => trial.output_bytes !== result?.output_bytes);
  const all = [...curve, ...others, ...(result ? [result] : [])];
  const sizes = all.map((point) => point.output_bytes);
  const [least, most] = [Math.min(...sizes), Math.max(...sizes)];
  const top = Math.max(...all.map((point) => point.kl_mean));
  const describe = (point) => `${bytes(point.output_bytes)}, KL ${figure(point.kl_mean, 3)}`;
  const readout = h("p.readout.small", result && `This result: ${describe(result)}`);

  function dot(kind, name, point) {
    const style = {
      left: `${(100 * (point.output_bytes - least)) / (most - least || 1)}%`,
      bottom: `${(100 * point.kl_mean) / (top || 1)}%`,
    };
    const onpointerenter = () => fill(readout, `${name}: ${describe(point)}`);
    return h(`span.dot.${kind}`, { style, onpointerenter });
  }

  const key = (kind, name) => h("span", h(`span.dot.${kind}`), name);
  return card(
    "Size against KL",
    "From all layers low to all high, with the most useful ones made high first.",
    h(
      "div.padded.stack",
      h(
        "div.drift",
        h(
          "div.scale.muted.small",
          [top, top / 2, 0].map((kl) => h("span", figure(kl, 2))),
        ),
        h(
          "div.plot",
          { role: "img", "aria-label": curve.map(describe).join("; ") },
          curve.map((point) => dot("estimate", "Estimate", point)),
          others.map((point) => dot("trial", "Trial", point)),
          result && dot("result", "This result", result),
        ),
        h("span.muted.small", "size"),
        h(
          "div.sizes.muted.small",
          [least, (least + most) / 2, most].map((size) => h("span", bytes(size))),
        ),
      ),
      h(
        "div.spread",
        readout,
        h(
          "div.legend.small.muted",
          key("estimate", "estimate"),
          others.length > 0 && key("trial", "measured trial"),
          result && key("result", "this result"),
        ),
      ),
    ),
  );
}
