// Picks the page from the address's fragment, since the paths themselves belong to the API.

import { announceOutage, ApiError, connection, setToken, token } from "./api.js";
import { comparePage } from "./compare_page.js";
import { fill, h, patch } from "./dom.js";
import { jobPage } from "./job_page.js";
import { jobsPage } from "./jobs_page.js";
import { newJobPage } from "./new_job_page.js";
import { arrive, leave, restore } from "./place.js";
import { signInPage } from "./sign_in_page.js";
import { problem } from "./widgets.js";
import { workersPage } from "./workers_page.js";

const PAGES = [
  [/^\/$/, jobsPage],
  [/^\/new$/, newJobPage],
  [/^\/compare$/, comparePage],
  [/^\/workers$/, workersPage],
  [/^\/jobs\/([\w-]+)$/, jobPage],
];

const main = document.querySelector("main");
const signOut = document.getElementById("sign-out");
let current = new AbortController();

/** A page draws into a root of its own, so a late reply cannot reach its successor. */
async function show(page, query, parts = []) {
  const hadFocus = document.activeElement.id;
  current.abort();
  const { signal } = (current = new AbortController());
  const root = h("div.page", h("p.empty.loading", "Loading…"));
  const setTitle = (title) => signal.aborted || (document.title = `${title} · Weighbridge`);
  fill(main, root);
  announceOutage(null);
  signOut.hidden = !token();
  document.getElementById("nav-jobs").ariaCurrent = [jobsPage, jobPage, comparePage].includes(page)
    ? "page"
    : null;
  document.getElementById("nav-workers").ariaCurrent = page === workersPage ? "page" : null;
  try {
    const shown = page({ root, signal, query, setTitle }, ...parts);
    if (hadFocus) document.getElementById(hadFocus)?.focus();
    await shown;
  } catch (error) {
    setTitle("Error");
    fill(
      root,
      h("h1", "This page cannot be shown"),
      problem(error.message),
      h("a", { href: "#/" }, "All jobs"),
    );
    if (!(error instanceof ApiError)) throw error;
  }
}

function route() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  for (const [pattern, page] of PAGES) {
    const match = (path || "/").match(pattern);
    if (match) return show(page, new URLSearchParams(search), match.slice(1));
  }
  show(() => Promise.reject(new ApiError(404, "not_found", "There is no such page.")));
}

addEventListener("hashchange", () => {
  leave();
  arrive();
  route();
  scrollTo(0, 0);
  if (!main.contains(document.activeElement)) main.focus({ preventScroll: true });
});
addEventListener("pagehide", leave);
connection.addEventListener("drawn", restore);
connection.addEventListener("unauthorized", () => {
  if (document.getElementById("token")) return;
  const wasRefused = Boolean(token());
  setToken(null);
  show((context) => signInPage(context, wasRefused, route));
});
connection.addEventListener("reach", ({ detail: reason }) => {
  const advice = [
    " Trying again; what you see may be out of date. Is ",
    h("code", "weighbridge serve"),
    " running?",
  ];
  patch(
    document.getElementById("outage"),
    reason && h("p.notice.bad", h("strong", reason), advice),
  );
});
signOut.addEventListener("click", () => {
  setToken(null);
  route();
});
arrive();
route();
