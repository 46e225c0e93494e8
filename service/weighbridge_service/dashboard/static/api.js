// Every call of the service. Addresses are relative, so a proxy may serve it under a prefix.

import { shellWord } from "./format.js";

const TOKEN = "weighbridge-token";
const TIMEOUT_MS = 15_000;
const SLOW_TIMEOUT_MS = 300_000;

/** Tells of `unauthorized`, of a page that is `drawn`, and of `reach` with an outage's reason. */
export const connection = new EventTarget();

export class ApiError extends Error {
  /** `errors` has a `field` and a `message` for each field that is at fault. */
  constructor(status, code, message, errors = []) {
    super(message);
    Object.assign(this, { status, code, errors, isOutage: [0, 502, 503, 504].includes(status) });
  }
}

export const token = () => sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN);

export function setToken(value, remember = false) {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(TOKEN);
  if (value) (remember ? localStorage : sessionStorage).setItem(TOKEN, value);
}

export const serviceUrl = () => new URL(".", location.href).href.replace(/\/$/, "");
export const jobRoute = (id, ...rest) => ["jobs", encodeURIComponent(id), ...rest].join("/");
export const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export async function call(route, { method = "GET", body, key, slow, bearer = token() } = {}) {
  const headers = {
    ...(bearer && { Authorization: `Bearer ${bearer}` }),
    ...(body && { "Content-Type": "application/json" }),
    ...(key && { "Idempotency-Key": key }),
  };
  const signal = AbortSignal.timeout(slow ? SLOW_TIMEOUT_MS : TIMEOUT_MS);
  let reply, text;
  try {
    reply = await fetch(route, {
      method,
      headers,
      signal,
      cache: "no-store",
      body: JSON.stringify(body),
    });
    text = await reply.text();
  } catch {
    throw new ApiError(0, "service_unreachable", "The service does not answer.");
  }
  if (reply.ok) return text && JSON.parse(text);
  if (reply.status === 401 && bearer === token())
    connection.dispatchEvent(new Event("unauthorized"));
  const isProblem = text && reply.headers.get("Content-Type") === "application/problem+json";
  const problem = isProblem
    ? JSON.parse(text)
    : { detail: `The service answered ${reply.status}.` };
  throw new ApiError(reply.status, problem.code, problem.detail, problem.errors);
}

export const READ_ONLY =
  "Your token may only read. To start, cancel or retry jobs, sign in with a read-write one.";

export const announceOutage = (detail) =>
  connection.dispatchEvent(new CustomEvent("reach", { detail }));

/** Calls `refresh` until it returns false or `signal` aborts. Outages are announced and waited out. */
export async function poll(signal, seconds, refresh) {
  while (!signal.aborted) {
    let [pause, outage] = [seconds, null];
    try {
      const goesOn = await refresh();
      if (!signal.aborted) connection.dispatchEvent(new Event("drawn"));
      if (goesOn === false) return;
    } catch (error) {
      if (!error.isOutage) throw error;
      [pause, outage] = [2, error.message];
    } finally {
      if (!signal.aborted) announceOutage(outage);
    }
    await new Promise((resolve) => setTimeout(resolve, 1000 * pause));
    // Frames stop while the tab is hidden, and so does polling.
    await new Promise(requestAnimationFrame);
  }
}

/** The call that submits `request`. The token is named, never quoted. */
export function asCurl(request) {
  return [
    `curl ${shellWord(serviceUrl())}/jobs`,
    token() && '-H "Authorization: Bearer $WEIGHBRIDGE_TOKEN"',
    "-H 'Content-Type: application/json'",
    `-d ${shellWord(JSON.stringify(request))}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
