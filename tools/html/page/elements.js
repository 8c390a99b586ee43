// What all sections are built from. Strings only ever become text nodes and attribute values, never markup.
"use strict";

// element("span.chip.culprit", {title: "..."}, "text", child, [more]); the attributes may be left out.
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  for (const child of children.flat(Infinity)) if (child) node.append(child);
  return node;
}

function section(id, title, lead, ...content) {
  return element("section", { id }, element("h2", title), lead && element("p.lead", lead), content);
}

// The content is made when it is first opened, which keeps a page of thousands of ranks quick.
function fold(summary, makeContent, open = false) {
  const details = element("details", { open }, element("summary", summary));
  const fill = () => details.children.length === 1 && details.append(element("div.folded", makeContent()));
  if (open) fill();
  else details.addEventListener("toggle", fill);
  return details;
}

function table(heading, rows) {
  const row = (tag, cells) => element("tr", cells.map((cell) => element(tag, cell)));
  return element("div.scroll", element("table.facts", row("th", heading), rows.map((cells) => row("td", cells))));
}

// Reports put code between backticks.
function prose(text) {
  const parts = text.split("`");
  return parts.length % 2 ? parts.map((part, i) => (i % 2 ? element("code", part) : part)) : text;
}

// A checkbox that starts ticked.
function option(text, apply) {
  const box = element("input", { type: "checkbox", checked: true, change: () => apply(box.checked) });
  return element("label.option", box, text);
}

function legend(entries) {
  return element("div.legend", entries.map(([style, text]) => element("span", element(`i.${style}`), text)));
}

const grouped = (number) => number.toLocaleString("en-US");
const counted = (count, one, many = `${one}s`) => `${grouped(count)} ${count === 1 ? one : many}`;

// "0, 2-3"
function ranges(numbers, most = 8) {
  const runs = [];
  for (const number of [...numbers].sort((a, b) => a - b)) {
    if (runs.length && runs.at(-1)[1] >= number - 1) runs.at(-1)[1] = number;
    else runs.push([number, number]);
  }
  const parts = runs.slice(0, most).map(([first, last]) => (first === last ? first : `${first}-${last}`));
  return parts.join(", ") + (runs.length > most ? `, … (${grouped(numbers.length)} in all)` : "");
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return [...groups.values()];
}

function duration(nanoseconds, digits = 3) {
  const units = [[3600e9, "h"], [60e9, "min"], [1e9, "s"], [1e6, "ms"], [1e3, "µs"], [1, "ns"]];
  const [size, unit] = units.find(([size]) => nanoseconds >= size) ?? units.at(-1);
  return `${Number((nanoseconds / size).toPrecision(digits))} ${unit}`;
}

const tooltip = element("div.tooltip", { hidden: true, role: "tooltip" });

// linesAt(event) gives the lines to show, of which the first is the title, or nothing.
function explainOnHover(node, linesAt) {
  const show = (event) => {
    const lines = linesAt(event)?.filter(Boolean);
    tooltip.hidden = !lines;
    if (!lines) return;
    tooltip.replaceChildren(...lines.map((line, i) => element(i ? "div" : "b", line)));
    const fitsBelow = event.clientY + 24 + tooltip.offsetHeight < innerHeight;
    tooltip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
    tooltip.style.top = `${event.clientY + (fitsBelow ? 16 : -tooltip.offsetHeight - 8)}px`;
  };
  node.addEventListener("pointermove", show);
  node.addEventListener("pointerdown", show);
  node.addEventListener("mouseleave", () => (tooltip.hidden = true));
  return node;
}
