// Figures and names as people read them.

const missing = (value) => value === null || value === undefined;

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  let unit = 0;
  for (; size >= 999.95 && unit < units.length - 1; unit++) size /= 1000;
  return `${size.toFixed(unit ? 1 : 0)} ${units[unit]}`;
}

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const fixed = (value, digits) => (missing(value) ? "–" : value.toFixed(digits));
export const percent = (share, digits = 0) =>
  missing(share) ? "–" : `${(100 * share).toFixed(digits)}%`;
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function figure(value, digits = 4) {
  if (missing(value)) return "–";
  const isExtreme = value !== 0 && (Math.abs(value) < 1e-5 || Math.abs(value) >= 1e7);
  return isExtreme ? value.toExponential(1) : String(Number(value.toPrecision(digits)));
}

export function sizeChange(before, after) {
  const share = 1 - after / Math.max(before, 1);
  if (Math.abs(share) < 0.005) return "same size";
  return share > 0 ? `${percent(share)} smaller` : `${percent(-share)} larger`;
}

export function duration(seconds) {
  if (seconds < 9.95) return `${Math.max(seconds, 0).toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  const minutes = Math.floor(whole / 60);
  return minutes < 60
    ? `${minutes} min ${whole % 60} s`
    : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const secondsBetween = (start, end) =>
  ((end ? new Date(end) : new Date()) - new Date(start)) / 1000;
export const moment = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export function ago(time) {
  const minutes = Math.floor(secondsBetween(time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 2880
    ? `${Math.floor(minutes / 60)} h ago`
    : `${Math.floor(minutes / 1440)} days ago`;
}

const modelName = (location) => location.replace(/\/+$/, "").split("/").pop() || location;

export const jobModel = ({ source, adapter }) =>
  [source, adapter].filter(Boolean).map(modelName).join(" + ");

export function targetName({ target }) {
  if (!target) return "validation";
  const variant = target.layout === "compressed-tensors" ? null : (target.layout ?? target.dtype);
  const rounding = target.rounding !== "nearest" && target.rounding;
  return [target.format, variant !== "auto" && variant, rounding].filter(Boolean).join(" · ");
}

export const shellWord = (text) =>
  /^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
