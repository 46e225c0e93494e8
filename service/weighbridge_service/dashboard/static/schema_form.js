// Form controls made from the OpenAPI document, so that a new option needs no change here.
// A part is `{ node, read() }`. It reads as undefined where the service's default should apply.

import { fill, h } from "./dom.js";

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
    if (form.properties) return this.section(form.properties, path, initial);
    const { control, read, hint } = controlFor(form, initial ?? undefined);
    return { node: this.#field(path, control, [form.description, hint]), read };
  }

  /** The parts for `properties`, and nested sections under legends of their own. */
  section(properties, path, initial) {
    const parts = Object.entries(properties).map(([name, schema]) => {
      const part = this.part(schema, [...path, name], initial?.[name]);
      return [
        name,
        part.isSection ? { ...part, node: h("fieldset", h("legend", name), part.node) } : part,
      ];
    });
    function read() {
      const given = parts
        .map(([name, part]) => [name, part.read()])
        .filter(([, value]) => value !== undefined);
      return given.length ? Object.fromEntries(given) : undefined;
    }
    return {
      node: h(
        "div.fields",
        parts.map(([, part]) => part.node),
      ),
      read,
      isSection: true,
    };
  }

  /** Puts each of the service's complaints at the field that it names. Returns those left over. */
  showErrors(detail) {
    const fields = [...this.#fields].filter(([, { control }]) => control.isConnected);
    for (const [, field] of fields) field.setError(null);
    const left = [];
    for (const complaint of detail ? detail.split(/; (?=[\w.]+: )/) : []) {
      const [field, message] = fieldOf(complaint, fields);
      if (field) field.setError(message);
      else left.push(complaint);
    }
    fields.find(([, { control }]) => control.ariaInvalid)?.[1].control.focus();
    return left;
  }

  #resolve(schema) {
    return schema.$ref ? this.#schemas[schema.$ref.split("/").pop()] : schema;
  }

  #choiceOfSections({ oneOf, discriminator: { propertyName: tag, mapping } }, path, initial) {
    const nameOf = ({ $ref }) => Object.keys(mapping).find((name) => mapping[name] === $ref);
    const options = oneOf.map((section) => h("option", nameOf(section)));
    const select = h(
      "select",
      { onchange: () => choose() },
      options,
      h("option", { value: "" }, "none: only validate the source"),
    );
    const [meaning, holder] = [h("span"), h("div")];
    let chosen;
    const choose = (values) => {
      const schema = select.value ? this.#resolve({ $ref: mapping[select.value] }) : {};
      const { properties = {} } = schema;
      // Options that every format shares come first in the schema, and matter least.
      const names = Object.keys(properties);
      const own = [...names.slice(names.indexOf(tag) + 1), ...names.slice(0, names.indexOf(tag))];
      chosen = this.section(
        Object.fromEntries(own.map((name) => [name, properties[name]])),
        path,
        values,
      );
      fill(
        meaning,
        schema.description ?? "Weighs the source against the reference, and writes nothing.",
      );
      fill(holder, select.value && disclosure(`Options of ${select.value}`, chosen));
    };
    if (initial !== undefined) select.value = initial?.[tag] ?? "";
    choose(initial);
    return {
      node: h("div.fields", this.#field([...path, tag], select, [meaning]), holder),
      read: () => (select.value ? { [tag]: select.value, ...chosen.read() } : undefined),
    };
  }

  #field(path, control, help) {
    const id = (control.id = `field-${path.join("-")}`);
    const error = h("p.error", { id: `${id}-error` });
    control.setAttribute("aria-describedby", `${id}-error ${id}-help`);
    function setError(message) {
      fill(error, withCode(message ?? ""));
      control.ariaInvalid = message ? "true" : null;
      for (let node = control; message && node; node = node.parentElement)
        if (node.tagName === "DETAILS") node.open = true;
    }
    this.#fields.set(path.join("."), { control, setError });
    const words = help
      .filter(Boolean)
      .map((part) => [typeof part === "string" ? withCode(part) : part, " "]);
    const label = h("label", { for: id }, path.at(-1));
    return h("div.field", label, control, error, h("p.help", { id: `${id}-help` }, words));
  }
}

/** Open from the start if it holds anything but defaults. */
export function disclosure(title, part) {
  return h("details", { open: part.read() !== undefined }, h("summary", title), part.node);
}

const withCode = (text) =>
  text.split("`").map((piece, index) => (index % 2 ? h("code", piece) : piece));

function fieldOf(complaint, fields) {
  const [, named, message] = complaint.match(/^([\w.]+): (.*)$/s) ?? [];
  const quoted = complaint.match(/`(\w+)`/)?.[1];
  const quotes = (control) =>
    control.value.length > 3 && control.tagName === "INPUT" && complaint.includes(control.value);
  const exact = fields.find(([path]) => named === path || named?.startsWith(`${path}.`));
  if (exact) return [exact[1], message];
  const near =
    fields.find(([path]) => path.split(".").pop() === quoted) ??
    fields.find(([, { control }]) => quotes(control));
  return [near?.[1], complaint];
}

function controlFor(form, initial) {
  const choices =
    form.enum ?? (form.type === "boolean" ? [true, false] : "const" in form && [form.const]);
  if (choices) return choiceControl(choices, form.default ?? undefined, initial);
  if (form.type === "array" || form.type === "object") return linesControl(form, initial);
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

function linesControl(form, initial) {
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
    return isList
      ? lines
      : Object.fromEntries(
          lines.map((line) =>
            line
              .match(/^([^=]*)=?(.*)$/s)
              .slice(1)
              .map((s) => s.trim()),
          ),
        );
  }
  return { control, read, hint: isList ? "One on each line." : "One `name=value` on each line." };
}
