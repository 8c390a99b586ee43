// Stacks, innermost first. Runs of library frames fold away between the user's own.

function frameLine(frame) {
  return element(frame.own ? "div.frame.own" : "div.frame",
    element("span.function", frame.function || "unknown function"), element("span.muted", frame.place),
    frame.source && element("pre", frame.source.trim()));
}

function frameList(frames) {
  const runs = [];
  for (const frame of frames) {
    if (runs.at(-1)?.[0].own === frame.own) runs.at(-1).push(frame);
    else runs.push([frame]);
  }
  const shown = (run) => run.map(frameLine);
  const folds = (run) => !run[0].own && run.length > 2 && runs.length > 1;
  return element("div.frames",
    runs.map((run) => (folds(run) ? fold(counted(run.length, "library frame"), () => shown(run)) : shown(run))));
}

function stackCard(stack, index) {
  const top = stack.frames.find((frame) => frame.own) ?? stack.frames[0];
  const summary = [
    element(`span.chip.${stack.role}`, stack.who),
    stack.threads && element("span.muted", stack.threads),
    top && element("code", `${top.place} in ${top.function}`),
  ];
  return element("div.card", fold(summary, () => frameList(stack.frames), index === 0));
}

function stacksSection({ stacks }) {
  if (!stacks.total) return null;
  const hidden = stacks.total - stacks.shown.length;
  const when = stacks.live
    ? "Where each process was when gputrace attached"
    : "Where each process waited for a collective, or else last called CUDA or NCCL";
  return section("stacks", "Stacks", `${when}. Equal stacks are shown once, innermost frame first.`,
    stacks.shown.map(stackCard), hidden > 0 && element("p.muted", `${counted(hidden, "more stack")} not shown.`));
}
