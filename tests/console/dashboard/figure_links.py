"""Discovers the dashboard's pages in a browser, and collects the links of their figures and chart bars."""

import re
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from itertools import batched
from urllib.parse import parse_qs, urlsplit

_SPEND_PATHS = ("/calls", "/explore", "/trace")
_MIN_CLICKABLE_PIXELS = 3
_CONCURRENT_FETCH_COUNT = 6
_WAIT_UNTIL = "const waitUntil = async (isDone) => { while (!isDone()) await new Promise((r) => setTimeout(r, 10)); };"
_OPEN_PAGE = f"""async (url) => {{
  {_WAIT_UNTIL}
  const previous = document.getElementById("main");
  document.dispatchEvent(new CustomEvent("open-page", {{ detail: url }}));
  await waitUntil(() => document.getElementById("main") !== previous || !document.body.hasAttribute("aria-busy"));
  const getValue = (id) => document.querySelector(`data#${{id}}`)?.value ?? null;
  return [document.getElementById("main") !== previous, getValue("total"), getValue("call-count")];
}}"""
_FETCH_TOTALS = """(urls) => Promise.all(urls.map(async (url) => {
  const headers = { Authorization: `Bearer ${localStorage.getItem("tokenbook.token")}` };
  const page = new DOMParser().parseFromString(await (await fetch(url, { headers })).text(), "text/html");
  return ["total", "call-count"].map((id) => page.querySelector(`data#${id}`)?.value ?? null);
}))"""
_LIST_ANCHORS = """() => [...document.querySelectorAll("#app a[href^='/']:not([download], [data-plain])")].map(
  (anchor) => [anchor.getAttribute("href"), anchor.textContent, anchor.dataset.figure, anchor.dataset.count])"""
# Records the URL of a click instead of opening it, so that one drawing of the chart serves all clicks.
# A hidden page does not refresh itself.
_INTERCEPT_CLICKS = """(chart) => {
  Object.defineProperty(document, "hidden", { value: true, configurable: true });
  chart.scrollIntoView({ block: "center" });
  chart.on("plotly_hover", ({ points: [point] }) => { chart.hoveredTime = point.data.x[point.pointIndex]; });
  chart.addEventListener("open-page", (event) => { event.stopPropagation(); chart.clickedUrl = event.detail; });
}"""
_LIST_SEGMENTS = """(element) => {
  const chart = JSON.parse(element.dataset.chart);
  const traces = element.querySelectorAll(".barlayer .trace");
  const plotTop = element.querySelector(".nsewdrag").getBoundingClientRect().top;
  const segments = chart.series.filter((series) => series.x.length).flatMap((series, traceIndex) =>
    [...traces[traceIndex].querySelectorAll(".point path")].map((path, index) => {
      const { x, y, width, height } = path.getBoundingClientRect();
      const role = series.estimated ? "estimate" : series.color === "rest" ? "rest" : "named";
      const center = { x: x + width / 2, y: y + height / 2 };
      return { role, time: series.x[index], amount: series.amounts[index], ...center, height };
    }));
  const totals = chart.total.x.map((time, index) => {
    const { x } = segments.find((segment) => segment.time === time && segment.height) ?? {};
    return { role: "total", time, amount: chart.total.amounts[index], x, y: plotTop + 2, height: x ? Infinity : 0 };
  });
  const positions = { [chart.total.x[0]]: "first", [chart.total.x.at(-1)]: "last" };
  return [...segments, ...totals].map((segment) => ({ ...segment, position: positions[segment.time] ?? "inner" }));
}"""
_AWAIT_HOVER = f"async (chart, time) => {{ {_WAIT_UNTIL} await waitUntil(() => chart.hoveredTime === time); }}"
_TAKE_CLICKED_URL = f"""async (chart) => {{
  {_WAIT_UNTIL}
  await waitUntil(() => chart.clickedUrl);
  const url = chart.clickedUrl;
  chart.clickedUrl = null;
  return url;
}}"""


@dataclass(frozen=True)
class FigureLink:
    source_url: str
    url: str
    amount: Decimal | None
    call_count: int | None
    is_chart_bar: bool = False

    @property
    def shape(self):
        """The target's path, and whether the figure is an amount, a count of calls or a count of a cost gap."""
        return urlsplit(self.url).path, self.call_count is None, "cost_gap" in parse_query(self.url)

    def matches_totals(self, total, call_count):
        return self.amount in (None, total) and self.call_count in (None, call_count)


def parse_query(url):
    return parse_qs(urlsplit(url).query, keep_blank_values=True)


def open_page(page, url):
    """Open `url` as a click on a link does. Return the page's total and call count, which are None if it has none."""
    is_opened, total, call_count = page.evaluate(_OPEN_PAGE, url)
    assert is_opened, url
    return _parse_totals(total, call_count)


def fetch_totals(page, urls):
    """Yield each URL with the result of `open_page`. The pages are parsed but not displayed, which is faster."""
    for batch in batched(urls, _CONCURRENT_FETCH_COUNT, strict=False):
        yield from zip(batch, (_parse_totals(*values) for values in page.evaluate(_FETCH_TOTALS, batch)), strict=True)


def _parse_totals(total, call_count):
    return total and Decimal(total), call_count and int(call_count)


def discover_pages(page):
    """Open one page of each path that links lead to from `/`. Yield its URL and anchors while it is displayed."""
    queue, seen_paths = deque(["/"]), {"/"}
    while queue:
        open_page(page, url := queue.popleft())
        page.locator("[data-fragment]").first.wait_for(state="detached")
        anchors = page.evaluate(_LIST_ANCHORS)
        for href, *_ in anchors:
            if (path := re.sub(r"/[0-9a-f-]{36}", "/ID", urlsplit(href).path)) not in seen_paths:
                seen_paths.add(path)
                queue.append(href)
        yield url, anchors


def list_figure_links(source_url, anchors):
    return [
        FigureLink(source_url, href, amount and Decimal(amount), count and int(count))
        for href, _, amount, count in anchors
        if amount or count
    ]


def list_unmarked_amounts(anchors):
    """Return the links to spend that have an amount in their text, and no `data-figure`."""
    return [
        (href, text)
        for href, text, amount, _ in anchors
        if amount is None and re.search(r"\$\d", text) and urlsplit(href).path in _SPEND_PATHS
    ]


def click_chart_bars(page, source_url, *, is_exhaustive):
    """Click the segments and the space above the bars. Unless `is_exhaustive`, click one segment of each kind."""
    if not page.locator("""[data-chart*='"periods"']""").count():
        return []
    chart, links = page.locator(".chart.clickable"), []
    chart.evaluate(_INTERCEPT_CLICKS)
    segments = [
        segment
        for segment in chart.evaluate(_LIST_SEGMENTS)
        if segment["role"] != "estimate" and segment["height"] >= _MIN_CLICKABLE_PIXELS
    ]
    if not is_exhaustive:
        by_kind = {(segment["role"], segment["position"]): segment for segment in segments}
        kinds = [("total", "first"), ("named", "last"), ("rest", "inner")]
        segments = [by_kind[kind] for kind in kinds if kind in by_kind]
    for segment in segments:
        page.mouse.move(segment["x"], segment["y"])
        chart.evaluate(_AWAIT_HOVER, segment["time"])
        page.mouse.click(segment["x"], segment["y"])
        links.append(FigureLink(source_url, chart.evaluate(_TAKE_CLICKED_URL), Decimal(segment["amount"]), None, True))
    return links
