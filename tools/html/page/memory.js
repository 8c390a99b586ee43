// Each GPU's memory, over the steps and by line.

const MOST_MEMORY_LINES = 5;

function byteSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 5);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

function memoryChart(gpu, user) {
  const { series } = user;
  if (series.length < 2) return null;
  // Against the whole GPU, a small job's growth would be a flat line.
  const full = user.peak_bytes > gpu.total_bytes / 4 ? Math.max(gpu.total_bytes, user.peak_bytes) : user.peak_bytes * 1.25;
  const stretches = (field) => series.map((span, i) => [i / series.length, (i + 1) / series.length, span[field] / full]);
  const linesAt = (share) => {
    const span = series[Math.floor(share * series.length)];
    return [`from step ${grouped(span.step)}`, `at most ${byteSize(span.peak_bytes)}`, `then ${byteSize(span.bytes)}`];
  };
  return chart({ shapes: [staircase("passing", stretches("peak_bytes"), true), staircase("held", stretches("bytes"), true)],
    top: byteSize(full), left: "step 0", right: grouped(series.at(-1).step), linesAt });
}

function memoryUser(gpu, user) {
  const rows = user.libraries.flatMap((library) => [
    [element("b", library.name), element("b", byteSize(library.peak_bytes)), "",
      library.caches && element("span.muted", "its cache grew at these lines; other lines may use it now")],
    ...library.lines.filter((line) => line.place).slice(0, MOST_MEMORY_LINES).map((line) =>
      ["", byteSize(line.peak_bytes), line.grown_bytes > 0 && byteSize(line.grown_bytes), [line.place, " ", sourceOf(line)]])]);
  const step = user.peak_step === null ? "" : ` at step ${grouped(user.peak_step)}`;
  return [
    element("p", element("b", user.name), `: ${byteSize(user.peak_bytes)} at its peak${step}, ${byteSize(user.bytes)} at the end `,
      user.growth_bytes_per_step > 0 && element("span.chip.waiting", `grows by ${byteSize(user.growth_bytes_per_step)} in each step`)),
    memoryChart(gpu, user),
    table(["library", "at the peak", "of that, after the warm-up", "line"], rows),
  ];
}

function memoryCard(gpu, index) {
  const summary = [element("b", `${gpu.title} on ${gpu.host}`),
    element("span.muted", `${gpu.processes.map((user) => user.name).slice(0, 4).join(", ")}: ${byteSize(gpu.peak_bytes)} of ${byteSize(gpu.total_bytes)} at the peak`)];
  const others = gpu.other_processes.map((other) => element("p", `Process ${other.pid}, outside the job: ${byteSize(other.bytes)}`));
  return element("div.card", fold(summary, () => [gpu.processes.map((user) => memoryUser(gpu, user)), others], index === 0));
}

function peaksChart(gpus) {
  const byRank = [...gpus].sort((a, b) => a.processes[0].rank - b.processes[0].rank);
  const full = Math.max(...gpus.map((gpu) => Math.max(gpu.total_bytes, gpu.peak_bytes)));
  const shapes = columns(byRank, [["held", (gpu) => gpu.peak_bytes]], full);
  const many = gpus.length > 64;
  if (many) shapes.push(pointer((byRank.indexOf(gpus[0]) + 0.5) / gpus.length));
  const linesAt = (share) => {
    const gpu = byRank[Math.floor(share * gpus.length)];
    return [`${gpu.title} on ${gpu.host}`, ...gpu.processes.slice(0, 8).map((user) => `${user.name}: ${byteSize(user.peak_bytes)}`)];
  };
  const label = (gpu) => `${gpu.title} on ${gpu.host}`;
  return element("div.card", element("h3", "The peak of each GPU", many && element("span.muted", " the line marks the fullest")),
    chart({ shapes, top: byteSize(full), left: label(byRank[0]), right: label(byRank.at(-1)), linesAt }));
}

function memorySection({ memory: { gpus } }) {
  if (!gpus.length) return null;
  const inFull = gpus.filter((gpu) => gpu.processes[0].libraries);
  const hidden = gpus.length - inFull.length;
  return section("memory", "Memory", "What the job allocated. Each process's context and code take several hundred MiB more.",
    gpus.length > 1 && peaksChart(gpus),
    inFull.map(memoryCard),
    hidden > 0 && element("p.muted", prose(`These are the fullest. \`gputrace memory --rank\` shows any of the ${grouped(hidden)} others.`)));
}
