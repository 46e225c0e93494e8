// Plots each result's size against its distance from the reference.

import { h } from "./dom.js";
import { bytes, figure, percent } from "./format.js";
import { card } from "./widgets.js";

const LABEL_PIXELS = 26;
const LEAST_LOSS = 1e-6;

export const numberOf = ({ number, standing }) => h(`span.number.${standing}`, number);

const lossOf = ({ kl_mean: kl, cosine_mean: cosine }) => kl ?? (cosine === null ? null : 1 - cosine);

export function sizePlot(results) {
  const shown = results.filter((each) => lossOf(each) !== null && each.standing !== "not_comparable");
  if (!shown.length) return null;
  const what = shown[0].kl_mean === null ? "1 − cosine" : "KL";
  const logOf = (result, errors = 0) =>
    Math.log(Math.max(lossOf(result) + errors * (result.kl_standard_error ?? 0), LEAST_LOSS));
  const x = axis(shown.map((result) => result.output_bytes), shown[0].output_bytes / 100);
  const y = axis(shown.flatMap((result) => [logOf(result), logOf(result, 1)]), 0.2);

  function point(result) {
    const [left, bottom] = [x.share(result.output_bytes), y.share(logOf(result))];
    const [low, high] = [Math.max(y.share(logOf(result, -1)), 0), y.share(logOf(result, 1))];
    const at = (height) => ({ left: percent(left, 2), bottom: percent(height, 2) });
    const figures = `${bytes(result.output_bytes)}, ${what} ${figure(lossOf(result), 3)}`;
    const title = `${result.number}, ${result.title}: ${figures}. ${result.reason}`;
    const onclick = () => document.getElementById(`result-${result.number}`).focus();
    const attributes = { type: "button", title, "aria-label": title, onclick, style: at(bottom) };
    const label = h(`button.number.${result.standing}`, attributes, result.number);
    const marks = [
      h("span.whisker", { style: { ...at(low), height: percent(high - low, 2) } }),
      h(`span.dot.${result.standing}`, { style: at(bottom) }),
    ];
    return { left, bottom, marks, label, leader: h("span.leader", { style: at(bottom) }) };
  }

  const points = shown.map(point);
  const plot = h(
    "div.plot.tall",
    points.map(({ leader, marks }) => [leader, marks]),
    points.map(({ label }) => label),
  );
  new ResizeObserver(() => spreadLabels(points, plot.clientWidth, plot.clientHeight)).observe(plot);
  const key = (standing, name) => h("span", h(`span.dot.${standing}`), name);
  return card(
    `Size against ${what}`,
    `The ${what} is how far a result's answers are from the reference's, so lower and further ` +
      "left is better. Its scale is logarithmic, and bars show errors.",
    h(
      "div.padded.stack",
      h(
        "div.drift.narrow",
        h(
          "div.scale.muted.small",
          y.ticks.toReversed().map((tick) => h("span", figure(Math.exp(tick), 2))),
        ),
        plot,
        h("span.muted.small", "size"),
        h(
          "div.sizes.muted.small",
          x.ticks.map((tick) => h("span", bytes(Math.max(tick, 0)))),
        ),
      ),
      h(
        "div.legend.small.muted",
        key("best", "best for its size"),
        key("beaten", "beaten in both"),
        shown.some(({ standing }) => standing === "failed") && key("failed", "failed"),
      ),
    ),
  );
}

function axis(values, leastMargin) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const margin = Math.max((most - least) * 0.08, leastMargin);
  const [start, end] = [least - margin, most + margin];
  return { share: (value) => (value - start) / (end - start), ticks: [start, (start + end) / 2, end] };
}

/** Moves each label to the nearest place that no point or other label has. */
function spreadLabels(points, width, height) {
  const taken = points.map(({ left, bottom }) => [left * width, bottom * height, LABEL_PIXELS * 0.7]);
  const isFree = (x, y) =>
    x > 0 &&
    x < width &&
    y > LABEL_PIXELS / 2 &&
    y < height &&
    taken.every(([u, v, room]) => Math.hypot(x - u, y - v) >= room);
  points.forEach(({ label, leader }, index) => {
    const [x, y] = taken[index];
    for (let step = 0; step < 1200; step++) {
      const [length, angle] = [20 + 8 * Math.floor(step / 24), (step * Math.PI) / 12];
      const [right, up] = [length * Math.cos(angle), length * Math.sin(angle)];
      if (!isFree(x + right, y + up)) continue;
      taken.push([x + right, y + up, LABEL_PIXELS]);
      label.style.transform = `translate(${right}px, ${-up}px)`;
      Object.assign(leader.style, { width: `${length}px`, rotate: `${-angle}rad` });
      break;
    }
  });
}
