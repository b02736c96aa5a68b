// Draws each [data-chart] element from the JSON that charts.py builds, in the style sheet's colors.
let plotlyPromise = null;

function loadPlotly() {
  plotlyPromise ??= new Promise((onload, onerror) => {
    const src = document.querySelector("meta[name=plotly]").content;
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
  return plotlyPromise;
}

// plotly.js parses tags and entities in every label, and series names are user text.
const escapeLabel = (text) => text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);

function resolveColor(element, name) {
  element.style.color = `var(--${name})`;
  return getComputedStyle(element).color;
}

function buildTrace(series, chart, getColor) {
  const color = getColor(series.color);
  const pattern = { shape: "/", size: 4, solidity: 0.55, fgcolor: color, bgcolor: getColor("card"), fgopacity: 1 };
  return {
    type: "bar",
    x: series.x,
    y: series.y,
    name: escapeLabel(series.name.length > 40 ? `${series.name.slice(0, 39)}…` : series.name),
    hovertext: series.text.map(escapeLabel),
    hoverinfo: "x+text+name",
    marker: series.estimated ? { color, pattern } : { color },
    ...(chart.grouped ? {} : { width: chart.step_ms * 0.72 }),
  };
}

// An invisible trace that adds each bar's total to its hover label.
function buildTotalTrace({ total, clipped_times, grain }) {
  const hovertext = total.text.map((text, index) => (clipped_times.includes(total.x[index]) ? `${text} (part of the ${grain})` : text));
  return { type: "scatter", mode: "markers", marker: { opacity: 0 }, x: total.x, y: total.y, name: total.name, hovertext, hoverinfo: "x+text+name" };
}

// Bars are centered on the start of their hour, day or week, so the axis begins at the bar that contains the period's start.
function computeRange(chart) {
  const monday = Date.UTC(2001, 0, 1);
  const floorToStep = (time) => time - ((((time - monday) % chart.step_ms) + chart.step_ms) % chart.step_ms);
  // The end bound, at index 1, is exclusive, so 1 ms is subtracted from it.
  const times = chart.range?.map((bound, index) => floorToStep(Date.parse(bound) - index)) ?? chart.series.flatMap((series) => series.x.map(Date.parse));
  const bounds = [Math.min(...times) - chart.step_ms * 0.6, Math.max(...times) + chart.step_ms * 0.6];
  return times.length ? bounds : [0, 1];
}

function buildLayout(chart, getColor) {
  const axis = { fixedrange: true, zeroline: false, automargin: true, ticklabelstandoff: 6 };
  const [first, last] = computeRange(chart);
  const isHourly = chart.grain === "hour";
  return {
    barmode: chart.grouped ? "group" : "stack",
    bargap: 0.28,
    showlegend: false,
    hovermode: "x unified",
    dragmode: false,
    margin: { l: 8, r: 8, t: 8, b: 8 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: getColor("muted") },
    hoverlabel: { bgcolor: getColor("card"), bordercolor: getColor("line"), font: { color: getColor("text") }, namelength: -1 },
    xaxis: {
      ...axis,
      type: "date",
      range: [first, last].map((time) => new Date(time).toISOString()),
      showgrid: false,
      showspikes: false,
      tickangle: 0,
      tickformat: isHourly ? "%H:%M<br>%-d %b" : "%-d %b",
      hoverformat: isHourly ? "%-d %b, %H:%M UTC" : "%a %-d %b %Y",
      ...(last - first < 5 * chart.step_ms ? { dtick: chart.step_ms } : {}),
    },
    yaxis: {
      ...axis,
      gridcolor: getColor("line"),
      nticks: 6,
      rangemode: "tozero",
      tickformat: "$,~f",
      tickformatstops: [{ dtickrange: [0.01, 0.99], value: "$,.2f" }],
    },
  };
}

// A unified hover reports every series of a bar, so the pointer's height determines the clicked segment.
function findClickedSeries(chart, time, clickedUsd) {
  let topUsd = 0;
  for (const series of chart.series.filter(({ url }) => url)) {
    topUsd += series.y[series.x.indexOf(time)] ?? 0;
    if (topUsd && clickedUsd <= topUsd) return series;
  }
  return chart.total;
}

function drillDown(element, chart, { points: [point], event }) {
  const time = point.data.x[point.pointIndex];
  const plotTop = element.querySelector(".nsewdrag").getBoundingClientRect().top;
  const url = new URL(findClickedSeries(chart, time, point.yaxis.p2d(event.clientY - plotTop)).url, location.href);
  for (const [name, value] of Object.entries(chart.periods[time])) url.searchParams.set(name, value);
  element.dispatchEvent(new CustomEvent("open-page", { bubbles: true, detail: url.pathname + url.search }));
}

export async function drawCharts(root) {
  for (const element of root.querySelectorAll("[data-chart]")) {
    await loadPlotly();
    if (!element.isConnected) return;
    const chart = JSON.parse(element.dataset.chart);
    const getColor = (name) => resolveColor(element, name);
    const traces = chart.series.map((series) => buildTrace(series, chart, getColor));
    if (chart.total) traces.push(buildTotalTrace(chart));
    await Plotly.react(element, traces, buildLayout(chart, getColor), { displayModeBar: false, responsive: true });
    element.removeAllListeners("plotly_click");
    element.classList.toggle("clickable", "total" in chart);
    if (chart.total) element.on("plotly_click", (click) => drillDown(element, chart, click));
  }
}

export function purgeCharts(root) {
  for (const element of root.querySelectorAll(".js-plotly-plot")) Plotly.purge(element);
}
