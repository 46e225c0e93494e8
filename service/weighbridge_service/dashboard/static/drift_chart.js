import { fill, h } from "./dom.js";
import { figure } from "./format.js";
import { layerAxis } from "./heat_map.js";
import { card } from "./widgets.js";

const share = (error) => (error === null ? "not finite" : `${figure(100 * error, 3)}%`);
const describe = ({ layer, relative_error: error }) => `layer ${layer}, ${share(error)}`;

export function driftChart(drift) {
  const size = ({ relative_error: error }) => error ?? Infinity;
  const largest = drift.reduce((most, layer) => (size(layer) > size(most) ? layer : most));
  const top = Math.max(0, ...drift.map((layer) => layer.relative_error ?? 0));
  const note =
    "How far each layer's output is from the reference's. It builds up with depth; a leap can mark where damage enters.";
  if (size(largest) === 0)
    return card("Drift by layer", "Every layer's output equals the reference's.");

  const readout = h("p.readout.small", `Largest: ${describe(largest)}`);
  function column(layer) {
    const style = { height: `${100 * Math.min(1, size(layer) / (top || 1))}%` };
    const bar = h(layer.relative_error === null ? "span.bar.bad" : "span.bar", { style });
    return h("span", { onpointerenter: () => fill(readout, `At ${describe(layer)}`) }, bar);
  }
  return card(
    "Drift by layer",
    note,
    h(
      "div.padded.stack",
      h(
        "div.drift",
        { style: { "--columns": drift.length } },
        h(
          "div.scale.muted.small",
          [top, top / 2, 0].map((error) => h("span", share(error))),
        ),
        h(
          "div.columns",
          { role: "img", "aria-label": drift.map(describe).join("; ") },
          drift.map(column),
        ),
        h("span.muted.small", "layer"),
        layerAxis(drift.map(({ layer }) => layer)),
      ),
      readout,
    ),
  );
}
