// The jobs that are ticked for a comparison. They stay so through filters and pages.

import { h, patch } from "./dom.js";

const STORED = "weighbridge-ticked";

export function ticks() {
  const ticked = new Set(JSON.parse(sessionStorage.getItem(STORED)));
  const bar = h("div.ticked", { "aria-live": "polite" });

  function update() {
    sessionStorage.setItem(STORED, JSON.stringify([...ticked]));
    const query = new URLSearchParams([...ticked].map((id) => ["job", id]));
    const action =
      ticked.size > 1
        ? h("a.button.primary", { href: `#/compare?${query}` }, `Compare ${ticked.size} results`)
        : h("span", "Tick another job to compare.");
    patch(bar, ticked.size > 0 && [action, h("button", { type: "button", onclick: clear }, "Clear")]);
  }

  function clear() {
    ticked.clear();
    for (const box of document.querySelectorAll("input.tick")) box.checked = false;
    document.querySelector("input.tick:enabled")?.focus({ preventScroll: true });
    update();
  }

  function box({ id, status }, name) {
    const hasReport = ["succeeded", "rejected"].includes(status);
    const input = h("input.tick", {
      type: "checkbox",
      id: `tick-${id}`,
      disabled: !hasReport,
      title: hasReport ? "Tick to compare" : "Only a job with a report can be compared",
      "aria-label": `Compare ${name}`,
      onchange() {
        input.checked ? ticked.add(id) : ticked.delete(id);
        update();
      },
    });
    // As an attribute, it would make the next poll replace the box, which may have the focus.
    input.checked = ticked.has(id);
    return input;
  }

  update();
  return { bar, box };
}
