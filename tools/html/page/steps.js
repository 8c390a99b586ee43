// Step time over the run, and where it went.

const HEADINGS = [["data", "waiting for data"], ["host", "the host's own work"], ["gpu", "waiting for the GPU"],
  ["ranks", "waiting for other ranks"]];
const MOST_STEP_LINES = 8;

const milliseconds = (ms) => (ms ? duration(ms * 1e6) : "0");

function stepChart({ series, slowdown, processes }) {
  const first = series[0].step;
  const count = series.at(-1).step + series.at(-1).steps - first;
  const full = 1.1 * Math.max(...series.filter((span) => !span.is_warm_up).map((span) => span.ms), 1e-6);
  const stretches = (field) => series.map((span) =>
    [(span.step - first) / count, (span.step + span.steps - first) / count, Math.min(span[field], span.ms) / full]);
  const several = processes.length > 1;
  const shapes = [staircase("use-gpu", stretches("ms"), true), staircase("use-host", stretches("host_ms"), true)];
  if (several) shapes.push(staircase("slowest-host", stretches("most_host_ms"), false));
  if (slowdown) shapes.push(pointer((slowdown.step - first) / count));
  const linesAt = (share) => {
    const span = series.findLast((one) => one.step <= first + share * count);
    const steps = span.steps === 1 ? `step ${grouped(span.step)}` : `steps ${grouped(span.step)} to ${grouped(span.step + span.steps - 1)}`;
    return [`${steps}: ${milliseconds(span.ms)}`, span.is_warm_up && "warm-up", `on the host: ${milliseconds(span.host_ms)}`,
      several && `on the slowest host: ${milliseconds(span.most_host_ms)}`];
  };
  return element("div.card", element("h3", "Over the run", slowdown && element("span.chip.waiting",
    `from ${milliseconds(slowdown.before_ms)} to ${milliseconds(slowdown.after_ms)} at step ${grouped(slowdown.step)}`)),
  chart({ shapes, top: milliseconds(full), left: `step ${grouped(first)}`, right: grouped(first + count - 1), linesAt }),
  legend([["slice.use-host", several ? "on a typical host, with its loader" : "on the host, with its loader"],
    ["slice.use-gpu", several ? "waiting for the GPU or other ranks" : "waiting for the GPU"],
    ...(several ? [["slice.slowest-host", "on the slowest host"]] : [])]));
}

function stepCard(title, view, several) {
  const parts = HEADINGS.filter(([name]) => view[`${name}_ms`] > 0).map(([name, words]) => {
    const ms = view[`${name}_ms`];
    const part = element(`i.use-${name}`, { style: `flex: ${(1000 * ms) / view.ms}` }, ms > view.ms / 12 && percent(ms, view.ms));
    return explainOnHover(part, () => [words, milliseconds(ms)]);
  });
  const rows = view.lines.filter((line) => line.ms >= view.ms / 100).slice(0, MOST_STEP_LINES).map((line) => [
    [element(`i.key.use-${line.heading}`), milliseconds(line.ms)], line.what, [line.place ?? "elsewhere", " ", !line.after && sourceOf(line)]]);
  return element("div.card", element("h3", `${title}: ${milliseconds(view.ms)}`, several && element("span.muted", ` on ${view.name}`)),
    element("div.parts", parts), table(["time", "spent on", "line"], rows));
}

function ranksChart({ processes, typical }) {
  const full = 1.05 * Math.max(...processes.map((process) => process.ms), 1e-6);
  const shapes = columns(processes, HEADINGS.map(([name]) => [`use-${name}`, (process) => process[`${name}_ms`]]), full);
  const shown = processes.findIndex((process) => process.process === typical.process);
  const many = processes.length > 64;
  if (many) shapes.push(pointer((shown + 0.5) / processes.length));
  const linesAt = (share) => {
    const process = processes[Math.floor(share * processes.length)];
    return [`${process.name}: ${milliseconds(process.ms)}`, ...HEADINGS.map(([name, words]) => `${words}: ${milliseconds(process[`${name}_ms`])}`)];
  };
  return element("div.card", element("h3", "A typical step of each rank", many && element("span.muted", ` the line marks ${typical.name}`)),
    chart({ shapes, top: milliseconds(full), left: processes[0].name, right: processes.at(-1).name, linesAt }));
}

function stepsSection({ steps }) {
  if (!steps.typical) return null;
  const several = steps.processes.length > 1;
  return section("steps", "Steps", "How long steps took, and what the host did meanwhile.",
    stepChart(steps),
    several && ranksChart(steps),
    stepCard("A typical step", steps.typical, several),
    stepCard(`The slowest, step ${grouped(steps.slowest.step)}`, steps.slowest, several),
    legend(HEADINGS.map(([name, words]) => [`slice.use-${name}`, words])),
    steps.remarks.map((remark) => element("p.muted", prose(`${remark[0].toUpperCase()}${remark.slice(1)}.`))));
}
