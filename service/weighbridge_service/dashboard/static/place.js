// Remembers, for each entry of the tab's history, where the user was and what they had typed.

const MAX_PLACES = 50;
const STORED = "weighbridge-places";
const CONTROLS = "a, button, input, select, textarea, summary";

const places = new Map(JSON.parse(sessionStorage.getItem(STORED)));
let current = {};
let isRestored = true;

history.scrollRestoration = "manual";

/** Takes up the present entry of the history. */
export function arrive() {
  if (!history.state) history.replaceState(`${Date.now()} ${Math.random()}`, "");
  current = places.get(history.state) ?? {};
  places.delete(history.state);
  places.set(history.state, current);
  isRestored = current.scroll === undefined;
}

export function leave() {
  if (isRestored) Object.assign(current, { scroll: scrollY, focus: nameOf(document.activeElement) });
  sessionStorage.setItem(STORED, JSON.stringify([...places].slice(-MAX_PLACES)));
}

/** Goes back to the remembered place, once the page has been drawn. */
export function restore() {
  if (isRestored) return;
  isRestored = true;
  const controls = [...document.querySelector("main").querySelectorAll(CONTROLS)];
  controls.find((control) => nameOf(control) === current.focus)?.focus({ preventScroll: true });
  scrollTo(0, current.scroll);
}

export const draft = () => current.draft;
export const keepDraft = (value) => (current.draft = value);

/** Changes the query in the address, with no new entry in the history. */
export function setQuery(changes) {
  const [, path, search] = location.hash.match(/^([^?]*)\??(.*)$/s);
  const query = new URLSearchParams(search);
  for (const [name, value] of Object.entries(changes))
    value ? query.set(name, value) : query.delete(name);
  history.replaceState(history.state, "", query.size ? `${path}?${query}` : path);
}

const nameOf = (element) =>
  element.matches(CONTROLS)
    ? element.id || element.getAttribute("href") || element.ariaLabel || element.textContent
    : null;
