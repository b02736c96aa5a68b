// Keeps the menu's links and each page's view state in the session history, so that they survive Back and a reload.
import { captureViewState } from "./view-state.js";

const MAX_TRAIL_LENGTH = 20;
const getSection = (url) => url.match(/^[/][^/?]*/)[0];
const listMenuLinks = (root) => [...root.querySelectorAll(".side nav a")];
// `trail` is empty except on a call's or a trace's page. It then lists the pages since the list that led there.
let entry = { trail: [], menuUrls: {} };

history.scrollRestoration = "manual";

export function saveViewState(root) {
  history.replaceState({ ...entry, viewState: captureViewState(root) }, "");
}

// Adds `url` to the history while `root` still shows `previousUrl`. Returns the view state of an earlier visit, if any.
export function pushEntry(root, previousUrl, page, url) {
  saveViewState(root);
  const visit = { url: previousUrl, title: root.querySelector("h1")?.textContent, viewState: history.state.viewState };
  const earlierVisit = entry.trail.findLast((other) => other.url === url);
  // Without a trail, a call or a trace was opened directly, and is not the page to return to.
  const trail = entry.trail.length || !root.querySelector("#back") ? [...entry.trail, visit] : [];
  if (trail.length > MAX_TRAIL_LENGTH) trail.splice(1, 1);
  entry = { ...entry, trail: page.getElementById("back") ? trail : [] };
  history.pushState(entry, "", url);
  return earlierVisit?.viewState;
}

// For Back, Forward and a reload. Returns the saved view state, if any.
export function loadEntry() {
  const { viewState, trail = [], menuUrls = entry.menuUrls } = history.state ?? {};
  entry = { trail, menuUrls };
  return viewState;
}

// A page without a period of its own keeps the previous page's menu. A call or a trace also links to its list as it was.
export function updateLinks(page) {
  const links = listMenuLinks(page).map((link) => [getSection(link.getAttribute("href")), link]);
  const ownUrls = Object.fromEntries(links.map(([section, link]) => [section, link.getAttribute("href")]));
  entry.menuUrls = page.querySelector("nav[data-sets-selection]") ? ownUrls : { ...ownUrls, ...entry.menuUrls };
  const [origin] = entry.trail;
  for (const [section, link] of links) link.setAttribute("href", origin && getSection(origin.url) === section ? origin.url : entry.menuUrls[section]);
  const backLink = page.getElementById("back");
  if (!backLink) return;
  backLink.setAttribute("href", origin?.url ?? entry.menuUrls["/calls"]);
  if (origin) backLink.textContent = `Back to ${origin.title}`;
}
