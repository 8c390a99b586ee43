// Puts the page together. Until it has, the text report stands in its place.

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  document.dispatchEvent(new Event("themechange"));
}

function pageHeader(data) {
  const started = `started ${data.started.replace("T", " ").replace("Z", " UTC")}`;
  const verdict = { clean: "no problems found", inconclusive: "inconclusive" }[data.verdict] ?? data.totals;
  return element("header",
    element("h1", data.program, element(`span.verdict.${data.verdict}`, verdict)),
    element("p.muted", [data.size, ...(data.run ? [started, `run ${data.run}`] : ["from logs and dumps"])].join("  ·  ")));
}

function showPage(data) {
  const sections = [
    ["Findings", findingsSection(data)],
    ["GPUs", machinesSection(data)],
    ["Steps", stepsSection(data)],
    ["Memory", memorySection(data)],
    ["Collectives", gridsSection(data)],
    ["Timeline", timelineSection(data)],
    ["Stacks", stacksSection(data)],
  ].filter(([, node]) => node);
  const plain = document.getElementById("plain");
  const switchTheme = () => setTheme(document.documentElement.dataset.theme !== "dark");
  document.body.append(
    element("nav", element("div",
      element("b", "gputrace"),
      sections.map(([name, node]) => element("a", { href: `#${node.id}` }, name)),
      element("button", { click: switchTheme }, "Light / dark"))),
    element("main", pageHeader(data), sections.map(([, node]) => node),
      element("footer", fold("The report as text, to paste", () => plain),
        element("p.muted", `Made by gputrace ${data.version}. This file is complete, and uses no network.`))),
    tooltip);
  plain.remove();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
setTheme(prefersDark.matches);
showPage(JSON.parse(document.getElementById("data").textContent));
