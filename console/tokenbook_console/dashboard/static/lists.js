// Applies a list's search, order and page. A list can be inside a form, so its search field has no form of its own.
function openListUrl(url) {
  // A GET would discard the page's preview, so the preview is requested again at the list's URL.
  const previewButton = document.querySelector("form:has([data-preview]) button[value=preview]");
  if (!previewButton) return document.dispatchEvent(new CustomEvent("open-page", { detail: url }));
  previewButton.form.setAttribute("action", url);
  previewButton.form.requestSubmit(previewButton);
}

function buildSearchUrl(search) {
  const input = search.querySelector("input");
  const url = new URL(search.dataset.url, location.href);
  if (input.value.trim()) url.searchParams.set(input.name, input.value.trim());
  return url.pathname + url.search;
}

// Both listeners use the capture phase, so that those of app.js do not also handle the event.
addEventListener("click", (event) => {
  const control = event.target.closest(".list-search button, a[data-list-link][href]");
  if (!control || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  event.stopPropagation();
  // app.js keeps the scroll position of a focused link, which would show the end of the next page.
  if (control.closest(".list-footer")) control.closest(".list").scrollIntoView();
  control.focus({ preventScroll: true });
  openListUrl(control.getAttribute("href") ?? buildSearchUrl(control.closest(".list-search")));
}, true);
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing || !event.target.matches(".list-search input")) return;
  event.preventDefault();
  event.stopPropagation();
  openListUrl(buildSearchUrl(event.target.closest(".list-search")));
}, true);
