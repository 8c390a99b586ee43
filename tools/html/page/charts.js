// Charts over steps, and over ranks.

const SVG = "http://www.w3.org/2000/svg";
const CHART_WIDTH = 1000;
const CHART_HEIGHT = 100;

function shape(tag, attributes) {
  const node = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// The plot stretches to any width, so its labels are ordinary text around it. `linesAt` gets a share of the width.
function chart({ shapes, top, left, right, linesAt }) {
  const plot = shape("svg", { viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, preserveAspectRatio: "none" });
  plot.append(...shapes);
  explainOnHover(plot, (event) => {
    const box = plot.getBoundingClientRect();
    return linesAt(Math.min(Math.max((event.clientX - box.left) / box.width, 0), 0.9999));
  });
  return element("div.chart", element("div.levels", element("span", top), element("span", "0")), plot,
    element("div.ends", element("span", left), element("span", right)));
}

// Each stretch is [from, to, level], as shares of the width and the height.
function staircase(style, stretches, filled) {
  const y = (level) => (CHART_HEIGHT * (1 - Math.min(level, 1))).toFixed(2);
  const x = (share) => (CHART_WIDTH * share).toFixed(2);
  const points = stretches.flatMap(([from, to, level]) => [`${x(from)},${y(level)}`, `${x(to)},${y(level)}`]);
  if (filled) points.push(`${x(stretches.at(-1)[1])},${y(0)}`, `${x(stretches[0][0])},${y(0)}`);
  return shape(filled ? "polygon" : "polyline", { class: style, points: points.join(" ") });
}

// One column for each item, stacked from `layers` of [style, amount of an item].
function columns(items, layers, full) {
  const gap = items.length <= 64 ? 0.08 : 0;
  const sums = items.map(() => 0);
  const stacked = layers.map(([style, amount]) => staircase(style, items.flatMap((item, i) => {
    const [from, to] = [(i + gap) / items.length, (i + 1 - gap) / items.length];
    const stretch = [from, to, (sums[i] += amount(item)) / full];
    return gap ? [[from, from, 0], stretch, [to, to, 0]] : [stretch];
  }), true));
  return stacked.reverse();
}

// Marks a column with a line, since among a thousand columns one is too thin to find.
function pointer(share) {
  return shape("line", { class: "pointer", x1: share * CHART_WIDTH, x2: share * CHART_WIDTH, y1: 0, y2: CHART_HEIGHT });
}

const percent = (part, all) => `${all ? Math.round((100 * part) / all) : 0} %`;
const sourceOf = (line) => line.location?.source && element("code", line.location.source.trim());
