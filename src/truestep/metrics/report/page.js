// Shows a chart's values on hover, and lets the reader hide a run. The page also works without it.
const reading = document.getElementById("reading");

function readingOf(curve, step) {
  const [steps, values] = JSON.parse(curve.dataset.points);
  if (!steps.length) return [];
  const distances = steps.map((each) => Math.abs(each - step));
  const nearest = distances.indexOf(Math.min(...distances));
  const row = document.createElement("span");
  row.className = `name ${curve.classList[1]}`;
  row.textContent = `${curve.dataset.label}: ${values[nearest]} at ${steps[nearest].toLocaleString()}`;
  return [row];
}

for (const chart of document.querySelectorAll(".chart")) {
  const [left, right, steps] = ["left", "right", "steps"].map((key) => Number(chart.dataset[key]));
  chart.onpointerleave = () => (reading.hidden = true);
  chart.onpointermove = ({ clientX, clientY }) => {
    const point = new DOMPoint(clientX, clientY).matrixTransform(chart.getScreenCTM().inverse());
    const x = Math.min(right, Math.max(left, point.x));
    for (const end of ["x1", "x2"]) chart.querySelector(".cursor").setAttribute(end, x);
    const step = ((x - left) / (right - left)) * steps;
    const curves = [...chart.querySelectorAll(".curve:not(.off)")];
    reading.replaceChildren(...curves.flatMap((curve) => readingOf(curve, step)));
    reading.hidden = !reading.childElementCount;
    reading.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - reading.offsetWidth - 20))}px`;
    reading.style.top = `${clientY + 14}px`;
  };
}

for (const name of document.querySelectorAll(".overview .name")) {
  const run = name.dataset.toggle;
  name.title = "Hide or show this run";
  name.onclick = () => {
    for (const part of document.querySelectorAll(`[data-run="${run}"], [data-toggle="${run}"]`)) {
      part.classList.toggle("off");
    }
  };
}
