// The filter control and the date picker of templates/selection.html.
const SEARCH_DELAY_MS = 200;
const getChecked = (form) => new FormData(form).getAll("value").map((text) => JSON.parse(text));
const getActionUrl = (form) => new URL(form.getAttribute("action"), location.href);
let suggestionRequest = new AbortController();
let searchTimer = null;

// As `build_filter_key` in the ledger's filters.py.
function getFilterKey(form) {
  return form.elements.field.value.replace(/^tags\.(.*!)$/s, "tags[$1]") + form.elements.operator.value;
}

// The value is JSON, because a form would change its line breaks.
function buildOption(value, isChecked) {
  const label = Object.assign(document.createElement("label"), { className: "checkbox" });
  const input = Object.assign(document.createElement("input"), { type: "checkbox", name: "value", value: JSON.stringify(value), checked: isChecked });
  label.append(input, Object.assign(document.createElement("bdi"), { textContent: value || "(none)" }));
  return label;
}

function showOptions(form, checked, suggestions) {
  const focusedValue = document.activeElement.name === "value" && document.activeElement.value;
  const values = new Set([...checked, ...(form.elements.search.value ? [] : [""]), ...suggestions]);
  form.querySelector("fieldset").replaceChildren(...[...values].map((value) => buildOption(value, checked.includes(value))));
  [...form.querySelectorAll("[name=value]")].find((input) => input.value === focusedValue)?.focus();
}

async function loadSuggestions(form, fetchWithToken) {
  const { field, search } = form.elements;
  const [status, url] = [form.querySelector("[role=status]"), new URL(form.dataset.filter, location.href)];
  url.searchParams.set("field", field.value);
  url.searchParams.set("search", search.value);
  suggestionRequest.abort();
  const { signal } = (suggestionRequest = new AbortController());
  status.textContent = "Loading values…";
  const result = await fetchWithToken(url, { signal }).then((response) => response.json()).catch(() => null);
  if (signal.aborted) return;
  showOptions(form, getChecked(form), result?.values ?? []);
  if (!result) status.textContent = "The suggestions could not be loaded. Type a value.";
  else if (result.has_more) status.textContent = `These are the first ${result.values.length} values. Type to search for others.`;
  else status.textContent = result.values.length ? "" : "No value matches in this period.";
  const knownFields = new Set([...field.options].map((option) => option.value));
  for (const name of result?.tag_fields ?? []) if (!knownFields.has(name)) field.add(new Option(name, name));
}

// Checks the values that the page's filter on the selected field already has.
function resetOptions(form, fetchWithToken) {
  showOptions(form, getActionUrl(form).searchParams.getAll(getFilterKey(form)), []);
  loadSuggestions(form, fetchWithToken);
}

// Returns null if nothing was chosen. Typed text is a value, unless it was a search for a value that is now checked.
export function buildFilterUrl(form) {
  const [url, key, checked, text] = [getActionUrl(form), getFilterKey(form), getChecked(form), form.elements.search.value];
  const current = url.searchParams.getAll(key);
  const wasSearch = checked.some((value) => !current.includes(value) && value.toLowerCase().includes(text.trim().toLowerCase()));
  const values = new Set(text && !wasSearch ? [...checked, text] : checked);
  if (!values.size && !current.length) {
    form.querySelector("[role=status]").textContent = "Select or type a value.";
    return null;
  }
  url.searchParams.delete(key);
  for (const value of values) url.searchParams.append(key, value);
  return url.pathname + url.search;
}

// The picker's last day is inclusive, but `to` in a URL is exclusive. The server swaps reversed days and says so.
export function formatExclusiveEnd(input) {
  const isReversed = input.valueAsNumber < input.form.elements.from?.valueAsNumber;
  return isReversed ? input.value : new Date(input.valueAsNumber + 86_400_000).toISOString().slice(0, 10);
}

export function registerFilterControl(fetchWithToken) {
  document.addEventListener("toggle", ({ target }) => {
    const form = target.matches(".filter-menu[open]") && target.querySelector("form");
    if (form && !form.querySelector("[name=value]")) resetOptions(form, fetchWithToken);
  }, true);
  document.addEventListener("input", ({ target }) => {
    if (!target.form?.matches("[data-filter]") || target.name === "value") return;
    clearTimeout(searchTimer);
    if (target.name === "search") searchTimer = setTimeout(loadSuggestions, SEARCH_DELAY_MS, target.form, fetchWithToken);
    else if (target.name === "field" || getActionUrl(target.form).searchParams.has(getFilterKey(target.form))) resetOptions(target.form, fetchWithToken);
  });
}
