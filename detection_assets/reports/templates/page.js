const base = {
  height: 320,
  margin: { l: 10, r: 10, t: 10, b: 10 },
  font: { family: "system-ui, sans-serif", size: 12, color: "#1b2333" },
  colorway: ["#2f6fde", "#f29a2e", "#1fa37a", "#d9485f", "#8a63d2", "#19a7c4", "#b58900", "#e377c2", "#6b7a90", "#7cb342"],
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must scroll the page
};
for (const element of document.querySelectorAll(".chart")) {
  const { data, layout } = JSON.parse(element.dataset.chart);
  Plotly.newPlot(element, data, { ...base, ...layout }, { responsive: true, displayModeBar: false });
}

// Plotly resizes too late for the print layout, so charts are set to a page's width first.
for (const [event, width] of [["beforeprint", 640], ["afterprint", null]]) {
  addEventListener(event, () => document.querySelectorAll(".chart").forEach((chart) => Plotly.relayout(chart, { width })));
}

for (const box of document.querySelectorAll("input[data-layer]")) {
  box.addEventListener("change", () => {
    for (const layer of document.querySelectorAll(`.layer.${box.dataset.layer}`)) layer.hidden = !box.checked;
  });
}
