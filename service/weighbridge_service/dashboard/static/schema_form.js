// Form controls made from the OpenAPI document, so that a new option needs no change here.
// A part is `{ node, read() }`. It reads as undefined where the service's default should apply.

import { ApiError } from "./api.js";
import { fill, h } from "./dom.js";
import { parseLabel } from "./labels.js";

export class SchemaForm {
  #schemas;
  #fields = new Map();

  constructor(openapi) {
    this.#schemas = openapi.components.schemas;
    const body = openapi.paths["/jobs"].post.requestBody.content["application/json"].schema;
    this.request = this.#resolve(body);
  }

  part(schema, path, initial) {
    const forms = (schema.anyOf ?? [schema]).map((form) => this.#resolve(form));
    const form = { ...forms.find((one) => one.type !== "null"), ...schema };
    if (form.discriminator) return this.#choiceOfSections(form, path, initial);
    if (form.properties) return this.#group(form, path, initial);
    const { control, read, hint } = controlFor(form, initial ?? undefined, path.join("."));
    return { node: this.#field(path, control, [form.description, hint]), read };
  }

  section(properties, path, initial) {
    const parts = Object.entries(properties).map(([name, schema]) => [
      name,
      this.part(schema, [...path, name], initial?.[name]),
    ]);
    return {
      node: h(
        "div.fields",
        parts.map(([, part]) => part.node),
      ),
      read: () => readAll(parts),
    };
  }

  /** Puts each error at the field that it names, or at its section. Returns the other messages. */
  showErrors(error) {
    const places = [...this.#fields].filter(([, { control }]) => control.isConnected);
    for (const [, place] of places) place.setError(null);
    if (!error?.errors?.length) return error ? [error.message] : [];
    const placeOf = ({ field }) =>
      places
        .filter(([path]) => `${field}.`.startsWith(`${path}.`))
        .reduce((best, next) => (next[0].length > best[0].length ? next : best), [""])[1];
    const placed = Map.groupBy(error.errors, placeOf);
    for (const [place, own] of placed) place?.setError(own.map((each) => each.message).join("; "));
    const first = [...placed.keys()].find(Boolean)?.control;
    (first?.querySelector("input, select, textarea") ?? first)?.focus();
    return (placed.get(undefined) ?? []).map(({ field, message }) => `${field}: ${message}`);
  }

  /** Takes away the errors that an edit may have cured. A lone one may be about two fields. */
  clearErrors(edited) {
    const shown = [...new Set(this.#fields.values())].filter(
      ({ control }) => control.isConnected && control.dataset.refused,
    );
    for (const { control, setError } of shown)
      if (shown.length === 1 || control.contains(edited)) setError(null);
  }

  #group({ properties, description }, path, initial) {
    const section = this.section(properties, path, initial);
    const node = h("fieldset");
    const [error, help] = this.#annotate(path, node, [description]);
    return { ...section, node: fill(node, h("legend", path.at(-1)), help, error, section.node) };
  }

  #resolve(schema) {
    return schema.$ref ? this.#schemas[schema.$ref.split("/").pop()] : schema;
  }

  #choiceOfSections({ oneOf, discriminator: { propertyName: tag, mapping } }, path, initial) {
    const nameOf = ({ $ref }) => Object.keys(mapping).find((name) => mapping[name] === $ref);
    const options = oneOf.map((section) => h("option", nameOf(section)));
    const select = h(
      "select",
      { oninput: () => choose() },
      options,
      h("option", { value: "" }, "none: only validate the source"),
    );
    const [meaning, holder] = [h("span"), h("div")];
    const leftOut = h("p.notice.warn", { role: "status" });
    // What was typed for any format, so that it outlasts a format that has no such option.
    const { [tag]: initialName, ...typed } = initial ?? {};
    let [chosen, names, taken] = [null, [], new Set()];
    const choose = () => {
      const [before, values] = [names, chosen?.read() ?? {}];
      for (const name of before) if (name in values || taken.has(name)) typed[name] = values[name];
      const schema = select.value ? this.#resolve({ $ref: mapping[select.value] }) : {};
      const { properties = {} } = schema;
      // Options that every format shares come first in the schema, and matter least.
      const all = Object.keys(properties);
      names = [...all.slice(all.indexOf(tag) + 1), ...all.slice(0, Math.max(all.indexOf(tag), 0))];
      const own = Object.fromEntries(names.map((name) => [name, properties[name]]));
      chosen = this.section(own, path, typed);
      const kept = chosen.read() ?? {};
      taken = new Set(Object.keys(kept));
      const lost = Object.keys(values).filter(
        (name) => !taken.has(name) && values[name] !== properties[name]?.default,
      );
      fill(
        meaning,
        schema.description ?? "Checks the source against the reference, and writes nothing.",
      );
      fill(leftOut, lost.length > 0 && `Left out, as they do not apply here: ${lost.join(", ")}.`);
      fill(holder, select.value && disclosure(`Options of ${select.value}`, chosen));
    };
    if (initial !== undefined) select.value = initialName ?? "";
    choose();
    const field = this.#field([...path, tag], select, [meaning]);
    this.#fields.set(path.join("."), this.#fields.get([...path, tag].join(".")));
    return {
      node: h("div.fields", field, leftOut, holder),
      read: () => (select.value ? { [tag]: select.value, ...chosen.read() } : undefined),
    };
  }

  #field(path, control, help) {
    const notes = this.#annotate(path, control, help);
    return h("div.field", h("label", { for: control.id }, path.at(-1)), control, notes);
  }

  /** Returns the paragraphs for the error and the help of a control, or of a fieldset. */
  #annotate(path, control, help) {
    const id = (control.id = `field-${path.join("-")}`);
    const error = h("p.error", { id: `${id}-error` });
    control.setAttribute("aria-describedby", `${id}-error ${id}-help`);
    function setError(message) {
      fill(error, withCode(message ?? ""));
      control.dataset.refused = message ? "true" : "";
      if (control.tagName !== "FIELDSET") control.ariaInvalid = message ? "true" : null;
      for (let node = control; message && node; node = node.parentElement)
        if (node.tagName === "DETAILS") node.open = true;
    }
    this.#fields.set(path.join("."), { control, setError });
    const words = help
      .filter(Boolean)
      .map((part) => [typeof part === "string" ? withCode(part) : part, " "]);
    return [error, h("p.help", { id: `${id}-help` }, words)];
  }
}

/** Reads pairs of a name and a part. */
export function readAll(parts) {
  const given = parts
    .map(([name, part]) => [name, part.read()])
    .filter(([, value]) => value !== undefined);
  return given.length ? Object.fromEntries(given) : undefined;
}

/** Open from the start if it holds anything but defaults. */
export function disclosure(title, part) {
  return h("details", { open: part.read() !== undefined }, h("summary", title), part.node);
}

const withCode = (text) =>
  text.split("`").map((piece, index) => (index % 2 ? h("code", piece) : piece));

function controlFor(form, initial, field) {
  const choices =
    form.enum ?? (form.type === "boolean" ? [true, false] : "const" in form && [form.const]);
  if (choices) return choiceControl(choices, form.default ?? undefined, initial);
  if (form.type === "array" || form.type === "object") return linesControl(form, initial, field);
  const isNumber = form.type === "number" || form.type === "integer";
  const value = initial === form.default ? null : initial;
  const control = h("input", {
    value,
    placeholder: form.default,
    spellcheck: "false",
    autocapitalize: "off",
  });
  function read() {
    const text = control.value.trim();
    // What is no number goes as it is, for the service to name the fault.
    return text === ""
      ? undefined
      : isNumber && Number.isFinite(Number(text))
        ? Number(text)
        : text;
  }
  return { control, read };
}

function choiceControl(choices, usual, initial) {
  const values = [usual, ...choices.filter((choice) => choice !== usual)];
  // The first is sent as nothing, since another option may change what the default is.
  const first = usual === undefined ? "default" : `default: ${usual}`;
  const control = h(
    "select",
    [first, ...values.slice(1)].map((value) => h("option", String(value))),
  );
  control.selectedIndex = Math.max(0, values.indexOf(initial));
  return {
    control,
    read: () => (control.selectedIndex ? values[control.selectedIndex] : undefined),
  };
}

function linesControl(form, initial, field) {
  const isList = form.type === "array";
  const text = (
    isList ? (initial ?? []) : Object.entries(initial ?? {}).map((pair) => pair.join("="))
  ).join("\n");
  const control = h("textarea", { rows: 2, spellcheck: "false" }, text);
  function read() {
    // Untouched, it keeps what lines cannot say, such as a prompt with a line break.
    if (text && control.value === text) return initial;
    const lines = control.value.split("\n").filter((line) => line.trim());
    if (!lines.length) return undefined;
    try {
      return isList ? lines : Object.fromEntries(lines.map(parseLabel));
    } catch ({ message }) {
      throw new ApiError(422, "invalid_request", message, [{ field, message }]);
    }
  }
  return { control, read, hint: isList ? "One on each line." : "One `name=value` on each line." };
}
