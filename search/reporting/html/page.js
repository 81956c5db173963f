"use strict";
const MAX_CLASS_COUNT = 20;
const getElement = (id) => document.getElementById(id);
const report = JSON.parse(getElement("data").textContent);
const frontFigures = new Map(report.fronts);
let selectedAxis = report.fronts[0][0];
let selectedTrial = report.initial_trial;

function createElement(tag, text, children = []) {
  const element = document.createElement(tag);
  element.append(text, ...children);
  return element;
}

function escapeHtml(text) {
  return createElement("span", text).innerHTML;
}

function getThemeColor(name) {
  return getComputedStyle(document.body).getPropertyValue(name);
}

function applyAxisTheme(axis) {
  return { gridcolor: getThemeColor("--line"), zeroline: false, automargin: true, ...structuredClone(axis) };
}

function drawFigure(id, { data, layout }) {
  const isFirstDraw = !getElement(id).data;
  const themedLayout = {
    paper_bgcolor: getThemeColor("--background"),
    plot_bgcolor: getThemeColor("--background"),
    font: { color: getThemeColor("--text"), family: "system-ui, sans-serif" },
    margin: { l: 50, r: 10, t: 30, b: 45 },
    legend: { orientation: "h", yanchor: "bottom", y: 1 },
    hovermode: "closest",
    uirevision: selectedAxis,
    xaxis: applyAxisTheme(layout.xaxis),
    yaxis: applyAxisTheme(layout.yaxis),
  };
  Plotly.react(id, data, themedLayout, { responsive: true, displayModeBar: false });
  if (isFirstDraw) getElement(id).on("plotly_click", handlePlotClick);
}

function handlePlotClick({ points }) {
  const number = points[0].customdata;
  if (number in report.trials) selectTrial(number);
}

function drawFront() {
  const { data, layout } = frontFigures.get(selectedAxis);
  const trace = data.find(({ customdata }) => customdata.includes(selectedTrial));
  const index = trace.customdata.indexOf(selectedTrial);
  const highlight = {
    x: [trace.x[index]],
    y: [trace.y[index]],
    mode: "markers",
    marker: { size: 22, symbol: "circle-open", color: report.colors.selected, line: { width: 2 } },
    hoverinfo: "skip",
    showlegend: false,
  };
  drawFigure("front", { data: [...data, highlight], layout });
  for (const button of getElement("axes").children) {
    button.setAttribute("aria-pressed", button.textContent === selectedAxis);
  }
}

function drawClassAccuracies() {
  const original = report.trials[0].class_accuracies;
  const selected = report.trials[selectedTrial].class_accuracies;
  getElement("by-class").hidden = !selected;
  if (!selected) return;
  const getDrop = (index) => original[index] - selected[index];
  const indices = [...selected.keys()]
    .filter((index) => selected[index] !== null)
    .sort((a, b) => getDrop(b) - getDrop(a))
    .slice(0, MAX_CLASS_COUNT);
  // Plotly renders some tags, including links.
  const labels = indices.map((index) => escapeHtml(report.classes[index] ?? String(index)));
  const buildBars = (name, accuracies, color) => {
    return { type: "bar", name, x: labels, y: indices.map((index) => accuracies[index]), marker: { color } };
  };
  const data = [
    buildBars("original", original, report.colors.original),
    buildBars(`trial ${selectedTrial}`, selected, report.colors.selected),
  ];
  const layout = { xaxis: { type: "category" }, yaxis: { title: { text: "%" }, range: [0, 100] } };
  drawFigure("classes", { data, layout });
}

function selectTrial(number) {
  selectedTrial = number;
  const trial = report.trials[number];
  getElement("trial").value = number;
  getElement("summary").replaceChildren(...trial.summary_lines.map((line) => createElement("p", line)));
  getElement("command").textContent = trial.command;
  const rows = trial.layer_rows.map((cells) => createElement("tr", "", cells.map((cell) => createElement("td", cell))));
  getElement("layers").tBodies[0].replaceChildren(...rows);
  drawFront();
  drawClassAccuracies();
}

function selectAxis(name) {
  selectedAxis = name;
  drawFront();
}

function drawPage() {
  selectTrial(selectedTrial);
  for (const [id, figure] of Object.entries(report.figures)) {
    if (figure) drawFigure(id, figure);
  }
}

for (const name of frontFigures.keys()) {
  const button = createElement("button", name);
  button.onclick = () => selectAxis(name);
  getElement("axes").append(button);
}
getElement("trial").append(...Object.keys(report.trials).map((number) => createElement("option", number)));
getElement("trial").onchange = (event) => selectTrial(Number(event.target.value));
matchMedia("(prefers-color-scheme: dark)").onchange = drawPage;
drawPage();
