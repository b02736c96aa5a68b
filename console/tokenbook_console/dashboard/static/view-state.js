// Captures what the reader has done on a page, and applies it to a new rendering of that page.
const FOCUSABLE = "a[href], button, input, select, textarea, summary, [tabindex]";
const CONTROLS = "input, select, textarea";
const editedControls = new WeakSet();

// Rows move between renderings, so an element is identified by its content and not by its position.
function describeElement(element) {
  const form = element.form ?? element.querySelector(":scope:is(details) form");
  const hiddenValues = [...(form?.querySelectorAll("input[type=hidden]") ?? [])].map((input) => input.value);
  const formKey = [form?.getAttribute("action"), hiddenValues];
  if (element.matches(CONTROLS)) return [formKey, element.name, element.matches("[type=checkbox], [type=radio]") && element.value];
  if (element.id) return element.id;
  if (element.matches("summary")) return ["summary", describeElement(element.parentElement)];
  const label = (element.querySelector("summary") ?? element).textContent.replace(/[\d\s,.]+/g, "");
  return [formKey, element.closest("[id]")?.getAttribute("id"), element.getAttribute("href") ?? label];
}

// Returns a Map from a key to each element that matches `selector`. Equal descriptions are numbered.
function indexElements(root, selector) {
  const groups = Map.groupBy(root.querySelectorAll(selector), (element) => JSON.stringify(describeElement(element)));
  return new Map([...groups].flatMap(([key, elements]) => elements.map((element, index) => [`${key}${index}`, element])));
}

const findKeys = (root, selector, predicate) => [...indexElements(root, selector)].filter(([, element]) => predicate(element)).map(([key]) => key);

// The result can be stored in `history.state`.
export function captureViewState(root) {
  return {
    scrollY,
    openKeys: findKeys(root, "details", (details) => details.open),
    focusKey: findKeys(root, FOCUSABLE, (element) => element === document.activeElement)[0],
  };
}

export function restoreViewState(root, state) {
  for (const [key, details] of indexElements(root, "details")) if (state.openKeys.includes(key)) details.open = true;
  indexElements(root, FOCUSABLE).get(state.focusKey)?.focus({ preventScroll: true });
  scrollTo(0, state.scrollY);
}

// Moves the edited controls of `root` into `page`. Returns false, and moves none, if `page` lacks one of them.
export function moveEditedControls(root, page) {
  const replacements = indexElements(page, CONTROLS);
  const edited = [...indexElements(root, CONTROLS)].filter(([, control]) => editedControls.has(control));
  if (!edited.every(([key]) => replacements.has(key))) return false;
  for (const [key, control] of edited) replacements.get(key).replaceWith(control);
  return true;
}

document.addEventListener("input", (event) => editedControls.add(event.target));
