import { fill, h } from "./dom.js";
import { capitalized, count } from "./format.js";

const TONES = {
  good: ["succeeded", "pass", "loads"],
  warn: ["warn", "misreads"],
  bad: ["rejected", "failed", "fail"],
  busy: ["running"],
};
const PAGE_ROWS = 50;

export const toneOf = (state) =>
  Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "idle";
export const badge = (state) => h(`span.badge.${toneOf(state)}`, capitalized(state));
export const empty = (...content) => h("p.empty", content);
export const notice = (message) => h("p.notice.idle", message);
export const problem = (message) => h("p.notice.bad", { role: "alert" }, message);

export function card(title, note, ...content) {
  return h("section.card", h("header", h("h2", title), note && h("p", note)), content);
}

export function tile(name, value, note) {
  return h("div.tile", h("dt", name), h("dd.value", value), note && h("dd.note", note));
}

export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.map(([name, value]) => value && h("div", h("dt", name), h("dd", value))),
  );
}

/** A name that may wrap after its dots and slashes. */
export function path(name) {
  return h(
    "code",
    name.split(/(?<=[./])/).map((part, index) => [index > 0 && h("wbr"), part]),
  );
}

/** A column is `{ title, cell(row), numeric }`. At phone width each row becomes a block. */
export function table(columns, rows) {
  const kind = (column) => (column.numeric ? ".numeric" : "");
  const heading = (column) => h(`th${kind(column)}`, { scope: "col" }, column.title);
  const cell = (column, row) => {
    const content = h("div", column.cell(row));
    return h(
      `td${kind(column)}`,
      { "data-title": column.title },
      content.hasChildNodes() && content,
    );
  };
  return h(
    "table",
    h("thead", h("tr", columns.map(heading))),
    h(
      "tbody",
      rows.map((row) =>
        h(
          "tr",
          columns.map((column) => cell(column, row)),
        ),
      ),
    ),
  );
}

/** Draws a page of `rows` at a time, so that any number of them costs the same. */
export function paged(rows, draw, size = PAGE_ROWS, { from = 0, onTurn } = {}) {
  if (rows.length <= size) return draw(rows);
  let start = 0;
  const [body, place] = [h("div"), h("span", { role: "status" })];
  const step = (name, by) => h("button", { type: "button", onclick: () => turn(start + by) }, name);
  const [previous, next] = [step("Previous", -size), step("Next", size)];
  function turn(first) {
    if (first < 0 || first >= rows.length) return;
    show(first);
    onTurn?.(first);
  }
  function show(first) {
    start = first;
    const end = Math.min(start + size, rows.length);
    fill(body, draw(rows.slice(start, end)));
    fill(place, `${count(start + 1)}–${count(end)} of ${count(rows.length)}`);
    previous.ariaDisabled = start === 0;
    next.ariaDisabled = end === rows.length;
  }
  show(from > 0 && from < rows.length ? from - (from % size) : 0);
  return [body, h("div.pager", place, previous, next)];
}

export function copyButton(label, text) {
  async function copy({ currentTarget: button }) {
    const value = typeof text === "function" ? text() : text;
    if (!value) return;
    try {
      await navigator.clipboard.writeText(value);
    } catch {
      // There is no clipboard API on plain HTTP, other than on localhost.
      const holder = h("textarea.offscreen", value);
      button.after(holder);
      holder.select();
      const isCopied = document.execCommand("copy");
      holder.remove();
      button.focus();
      if (!isCopied) return prompt("Copy this:", value);
    }
    fill(button, "Copied");
    setTimeout(() => fill(button, label), 1500);
  }
  return h("button", { type: "button", onclick: copy, "aria-live": "polite" }, label);
}

export function snippet(title, text) {
  return h(
    "figure.snippet",
    h("figcaption", h("span", title), copyButton("Copy", text)),
    h("pre", text),
  );
}
