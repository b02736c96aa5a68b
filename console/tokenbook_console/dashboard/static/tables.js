// Narrows a table that is wider than its card, or else lays it out as one labelled block per row, so that no amount needs scrolling.
let fittedWidth = innerWidth;

// The browser has resolved `colspan` and `rowspan`, so a cell's heading is the one at the same horizontal offset.
function listCellLabels(table) {
  const headings = [...(table.tHead?.rows[0].cells ?? [])].filter((heading) => heading.offsetWidth);
  const labels = new Map(headings.map((heading) => [heading.offsetLeft, heading.textContent.trim()]));
  const cells = [...table.querySelectorAll(":scope > :is(tbody, tfoot) > tr > *")];
  return cells.filter((cell) => cell.offsetLeft && cell.colSpan === 1).map((cell) => [cell, labels.get(cell.offsetLeft) ?? ""]);
}

const isTooWide = (table) => table.parentElement.scrollWidth > table.parentElement.clientWidth;

// Each step measures all tables before it changes any, so that it lays out the page only once.
export function fitTables(root) {
  const tables = [...root.querySelectorAll(".scroll > table")];
  const scrollPosition = scrollY;
  for (const table of tables) table.classList.remove("compact", "stacked");
  for (const table of tables.filter(isTooWide)) table.classList.add("compact");
  const wideTables = tables.filter(isTooWide);
  for (const [cell, label] of wideTables.flatMap(listCellLabels)) cell.dataset.label = label;
  for (const table of wideTables) table.classList.replace("compact", "stacked");
  if (scrollY !== scrollPosition) scrollTo(0, scrollPosition);
}

document.addEventListener("toggle", (event) => fitTables(event.target), true);
addEventListener("resize", () => {
  if (innerWidth !== fittedWidth) fitTables(document);
  fittedWidth = innerWidth;
});
