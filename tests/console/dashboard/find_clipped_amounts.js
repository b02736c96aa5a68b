// Returns a description of each dollar amount that is hidden, broken across lines, or outside a box that contains it.
() => {
  const TOLERANCE_PX = 1;
  const problems = [];

  function findProblem(element, rects) {
    if (!rects.length || !element.checkVisibility({ visibilityProperty: true })) return "is hidden";
    if (rects.some((rect) => Math.abs(rect.top - rects[0].top) > TOLERANCE_PX)) return "is broken across lines";
    const { left, top, bottom } = rects[0];
    const { right } = rects.at(-1);
    if (left < 0 || right > document.documentElement.clientWidth) return "is outside the viewport";
    for (let box = element; box !== document.body; box = box.parentElement) {
      const isClipping = getComputedStyle(box).overflow !== "visible";
      if (!isClipping && !box.matches(".card, .notice, td, th, li, dd")) continue;
      const bounds = box.getBoundingClientRect();
      const excess = Math.max(bounds.left - left, right - bounds.right, ...(isClipping ? [bounds.top - top, bottom - bounds.bottom] : []));
      if (excess > TOLERANCE_PX) return `is outside its <${box.localName} class="${box.getAttribute("class") ?? ""}">`;
    }
  }

  const walker = document.createTreeWalker(document.querySelector(".side + main"), NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.parentElement.closest("title, option, textarea, details:not([open]) > :not(summary)")) continue;
    for (const match of node.data.matchAll(/[~+−]*\$[\d,.]*\d/g)) {
      const range = new Range();
      range.setStart(node, match.index);
      range.setEnd(node, match.index + match[0].length);
      const problem = findProblem(node.parentElement, [...range.getClientRects()].filter((rect) => rect.width));
      if (problem) problems.push(`${match[0]} in #${node.parentElement.closest("[id]").id} ${problem}`);
    }
  }
  return problems;
}
