// Signs in, and fetches each page from the server with the token. session.py explains why no cookie is used.
import { drawCharts, purgeCharts } from "./charts.js";
import { loadEntry, pushEntry, saveViewState, updateLinks } from "./history.js";
import { RefreshError, checkNoSelection, scheduleRefresh, stopRefresh } from "./refresh.js";
import { TOKEN_KEY, UNREACHABLE_MESSAGE, downloadFile, fetchWithToken, readProblem, saveResponse, showError } from "./requests.js";
import { buildFilterUrl, formatExclusiveEnd, registerFilterControl } from "./selection.js";
import { fitTables } from "./tables.js";
import { captureViewState, moveEditedControls, restoreViewState } from "./view-state.js";

const INVALID_TOKEN_MESSAGE = "Your token is no longer valid. Sign in again.";
const getById = (id) => document.getElementById(id);
const app = getById("app");
const getCurrentUrl = () => location.pathname + location.search;
let pageRequest = new AbortController();
let displayedUrl = null;
let isPosting = false;

function signOut(problem = "") {
  pageRequest.abort();
  stopRefresh();
  localStorage.removeItem(TOKEN_KEY);
  purgeCharts(app);
  app.replaceChildren();
  displayedUrl = null;
  document.title = "Sign in · Tokenbook";
  getById("sign-in").hidden = false;
  getById("sign-in-problem").textContent = problem;
  getById("token").focus();
}

async function signIn(token) {
  let problem = "The token is not valid.";
  if (/^[ -~]+$/.test(token)) {
    const response = await fetchWithToken("/session", {}, token).catch(() => null);
    if (response?.ok) {
      localStorage.setItem(TOKEN_KEY, token);
      getById("token").value = "";
      return loadPage(getCurrentUrl());
    }
    problem = await response?.json().then((body) => body.detail, () => null) ?? UNREACHABLE_MESSAGE;
  }
  if (!localStorage.getItem(TOKEN_KEY)) return signOut(problem);
  await loadPage(getCurrentUrl());
  showError(`${problem} You are still signed in as before.`);
}

async function loadPage(url, { push = false, message = "", formId = null, ...options } = {}) {
  pageRequest.abort();
  const { signal } = (pageRequest = new AbortController());
  const isPost = (isPosting = options.method === "POST");
  document.body.setAttribute("aria-busy", "true");
  try {
    const response = await fetchWithToken(url, { ...options, signal });
    if (response.status === 401) return signOut(INVALID_TOKEN_MESSAGE);
    if (response.headers.has("Content-Disposition")) {
      await saveResponse(response);
      history.replaceState(null, "", "/");
      return loadPage("/");
    }
    // The response of `build_redirect` in forms.py.
    if (isPost && response.ok && response.headers.get("Content-Type") === "application/json") {
      const redirect = await response.json();
      return loadPage(redirect.location, { push: true, message: redirect.message });
    }
    // User text is escaped only in HTML responses, so no other response may be parsed as HTML.
    if (!response.headers.get("Content-Type")?.startsWith("text/html")) return showError(`The console responded with status ${response.status}. Its log has the cause.`);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!response.ok && page.getElementById(formId)) return replaceForm(page.getElementById(formId));
    if (response.redirected) url = response.url.slice(location.origin.length);
    let viewState = null;
    if (push && url !== getCurrentUrl()) viewState = pushEntry(app, displayedUrl, page, url);
    else if (!push && !isPost) viewState = loadEntry();
    if (response.redirected) history.replaceState(history.state, "", url);
    updateLinks(page);
    if (isPost) keepChosenFiles(page);
    if (message) page.querySelector("main > header").after(buildStatusNotice(message));
    replacePage(page, push, viewState);
    saveViewState(app);
    scheduleRefresh(refreshPage, isPost);
  } catch (error) {
    if (error.name !== "AbortError") showError(UNREACHABLE_MESSAGE);
  } finally {
    if (pageRequest.signal === signal) {
      isPosting = false;
      document.body.removeAttribute("aria-busy");
    }
  }
}

// Shows the errors of a rejected form on the page that submitted it. A field named "id" shadows `form.id`.
function replaceForm(form) {
  getById(form.getAttribute("id")).replaceWith(form);
  form.querySelector("[aria-invalid]")?.focus();
}

// HTML cannot fill a file input, so a confirmation could otherwise not send the previewed files again.
function keepChosenFiles(page) {
  for (const input of page.querySelectorAll("input[type=file][id]")) input.files = getById(input.id)?.files ?? null;
}

function buildStatusNotice(message) {
  const notice = Object.assign(document.createElement("div"), { className: "notice good", role: "status" });
  notice.dataset.message = "";
  notice.append(Object.assign(document.createElement("span"), { textContent: message }));
  return notice;
}

// Focuses the first invalid field, a preview, the element with the previously focused id, or #main, in that order.
function replacePage(page, scrollToTop, viewState) {
  const focusedId = document.activeElement.id;
  const isFirst = displayedUrl === null;
  showError("");
  purgeCharts(app);
  getById("sign-in").hidden = true;
  document.title = page.title;
  app.replaceChildren(...page.body.children);
  fitTables(app);
  displayedUrl = getCurrentUrl();
  const focusTarget = app.contains(getById(focusedId)) && focusedId !== "main" && getById(focusedId);
  if (!isFirst) (focusTarget || getById("main")).focus({ preventScroll: true });
  if (scrollToTop && !focusTarget) scrollTo(0, 0);
  if (viewState) restoreViewState(app, viewState);
  else if (!(focusTarget && focusTarget.closest(".list-controls, .sort"))) (app.querySelector("[aria-invalid]") ?? app.querySelector("[data-preview]"))?.focus();
  for (const menu of app.querySelectorAll(".menu[open]:not(:has([aria-invalid]))")) menu.open = false;
  drawCharts(app);
  for (const placeholder of app.querySelectorAll("[data-fragment]")) loadFragment(placeholder, viewState);
}

// Replaces only the content, and keeps the scroll position, the focus, open sections and typed text.
async function refreshPage(signal) {
  const response = await fetchWithToken(displayedUrl, { signal });
  if (response.status === 401) return signOut(INVALID_TOKEN_MESSAGE);
  if (!response.ok || !response.headers.get("Content-Type")?.startsWith("text/html")) throw new RefreshError(await readProblem(response));
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const [main, newMain] = [getById("main"), page.getElementById("main")];
  checkNoSelection();
  const viewState = captureViewState(main);
  if (!moveEditedControls(main, newMain)) throw new RefreshError("A refresh would remove a field that you edited.");
  const statusNotice = main.querySelector(":scope > [data-message]");
  if (statusNotice) newMain.querySelector("header").after(statusNotice);
  purgeCharts(main);
  document.title = page.title;
  main.replaceChildren(...newMain.children);
  fitTables(main);
  restoreViewState(main, viewState);
  drawCharts(main);
  for (const placeholder of main.querySelectorAll("[data-fragment]")) loadFragment(placeholder, viewState);
  scheduleRefresh(refreshPage, false);
}

// Replaces the placeholder with a section that is too slow to delay its page. `viewState` may refer to that section.
async function loadFragment(placeholder, viewState) {
  const initialScrollY = scrollY;
  const response = await fetchWithToken(placeholder.dataset.fragment, { signal: pageRequest.signal }).catch(() => null);
  const isHtml = response?.ok && response.headers.get("Content-Type")?.startsWith("text/html");
  const html = isHtml && (await response.text().catch(() => null));
  if (!placeholder.isConnected) return;
  if (!html) {
    placeholder.querySelector("[role=status]").textContent = "This section could not be loaded. Reload the page, or narrow the period.";
    return;
  }
  const hasScrolled = scrollY !== initialScrollY;
  placeholder.replaceWith(...new DOMParser().parseFromString(html, "text/html").body.children);
  fitTables(app);
  if (viewState && !hasScrolled) restoreViewState(app, viewState);
}

// Appends the form's fields to its action URL.
function submitForm(form, submitter) {
  if (isPosting && form.method === "post") return;
  const url = new URL(form.getAttribute("action"), location.href);
  const fields = new FormData(form, submitter);
  for (const input of form.querySelectorAll("[data-inclusive]")) {
    if (input.value) fields.set(input.name, formatExclusiveEnd(input));
  }
  // Its fields stay out of the URL, and so out of access logs. The address becomes the form's action.
  if ("bodyOnly" in form.dataset) return loadPage(url.pathname + url.search, { method: "POST", body: fields, push: true });
  if ("filter" in form.dataset) {
    const filterUrl = buildFilterUrl(form);
    return filterUrl && loadPage(filterUrl, { push: true });
  }
  for (const [name, value] of fields) if (value && typeof value === "string") url.searchParams.append(name, value);
  const target = url.pathname + url.search;
  return form.method === "post" ? loadPage(target, { method: "POST", body: fields }) : loadPage(target, { push: true, formId: form.getAttribute("id") });
}

function switchTheme() {
  const root = document.documentElement;
  const isDark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("tokenbook.theme", root.dataset.theme);
  drawCharts(app);
}

function loadCurrentUrl() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token !== null) {
    history.replaceState(null, "", getCurrentUrl());
    signIn(token);
  } else if (!localStorage.getItem(TOKEN_KEY)) signOut();
  else if (displayedUrl !== getCurrentUrl()) loadPage(getCurrentUrl());
  else if (history.state?.viewState) restoreViewState(app, history.state.viewState);
}

document.addEventListener("click", (event) => {
  if (event.target.closest("#sign-out")) return signOut();
  if (event.target.closest("#reload")) return loadPage(displayedUrl);
  if (event.target.closest("#theme")) return switchTheme();
  for (const menu of app.querySelectorAll(".menu[open]")) if (!menu.contains(event.target)) menu.open = false;
  const link = event.target.closest("a[href^='/']:not([data-plain])");
  const isFile = link?.hasAttribute("download");
  if (!link || (!isFile && (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey))) return;
  event.preventDefault();
  if (isFile) downloadFile(link);
  else loadPage(link.pathname + link.search, { push: true });
});
document.addEventListener("keydown", (event) => {
  // In a preview's reason field, Enter would otherwise press the form's first button, which only previews again.
  const preview = event.key === "Enter" && event.target.matches("input") && event.target.closest("[data-preview]");
  if (preview) {
    event.preventDefault();
    return event.target.form.requestSubmit(preview.querySelector("button[value=confirm]"));
  }
  const menu = event.key === "Escape" && event.target.closest(".menu[open]");
  if (!menu) return;
  menu.open = false;
  menu.querySelector("summary").focus();
});
document.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.closest("#sign-in")) signIn(getById("token").value.trim());
  else submitForm(event.target, event.submitter);
});
document.addEventListener("input", (event) => {
  if (!event.target.closest("[data-preview]")) event.target.form?.querySelector("[data-preview]")?.remove();
});
document.addEventListener("change", (event) => {
  if (event.target.form?.hasAttribute("data-live")) submitForm(event.target.form);
});
registerFilterControl(fetchWithToken);
document.addEventListener("open-page", (event) => loadPage(event.detail, { push: true }));
document.addEventListener("scrollend", () => displayedUrl === getCurrentUrl() && saveViewState(app));
addEventListener("popstate", loadCurrentUrl);
addEventListener("storage", (event) => {
  if (event.key !== TOKEN_KEY) return;
  displayedUrl = null;
  loadCurrentUrl();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts(app));
loadCurrentUrl();
