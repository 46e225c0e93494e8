// Labels as people type them, in the form and in the filter.

/** Returns the name and the value of `name=value`, or throws with the right spelling. */
export function parseLabel(text) {
  const [, name, value] = text.match(/^([^=]*)=(.*)$/s) ?? [];
  if (name?.trim()) return [name.trim(), value.trim()];
  const [, first, rest] = text.trim().match(/^([^:=\s]*)[:=\s]*(.*)$/s);
  throw new RangeError(`A label needs a name and a value. Write ${first || "name"}=${rest || "value"}`);
}
