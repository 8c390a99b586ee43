// The last moments, drawn on a canvas.

const ACTIVITIES = { launch: "launch", memory: "memory", collective: "collective", wait: "wait for the GPU",
  poll: "poll", other: "other call", exception: "exception or failed call", range: "NVTX range",
  "kernel-run": "kernel on the GPU" };
const AXIS_HEIGHT = 26;
const TITLE_HEIGHT = 28;
const LANE_HEIGHT = 20;
const MOST_DEPTH = 5;
const SLICES_AT_FIRST = 24;

// The last index whose value is at most this one, or zero.
function bisect(sorted, value) {
  let [low, high] = [0, sorted.length - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (sorted[middle] <= value) low = middle;
    else high = middle - 1;
  }
  return low;
}

// Maps times to positions. Calls take microseconds and hangs take minutes, so quiet stretches can be shortened.
class TimeScale {
  constructor(slices, shorten) {
    this.times = [...new Set(slices.flatMap((slice) => [slice.begin, slice.end]))].sort((a, b) => a - b);
    const gaps = this.times.slice(1).map((time, i) => time - this.times[i]);
    const usual = [...gaps].sort((a, b) => a - b)[gaps.length >> 1] ?? 1;
    const limit = shorten ? 4 * usual : Infinity;
    this.positions = [0];
    this.shortened = [];
    gaps.forEach((gap, i) => {
      const width = gap <= limit ? gap : Math.min(gap, limit * (1 + Math.log10(gap / limit)) ** 2);
      this.positions.push(this.positions[i] + width);
      if (gap > 20 * limit) this.shortened.push([this.times[i], this.times[i + 1]]);
    });
    this.length = Math.max(this.positions.at(-1), 1);
  }

  static convert(from, to, value) {
    const i = Math.min(bisect(from, value), from.length - 2);
    return i < 0 ? to[0] : to[i] + ((value - from[i]) * (to[i + 1] - to[i])) / (from[i + 1] - from[i]);
  }
  position(time) {
    return TimeScale.convert(this.times, this.positions, time);
  }
  time(position) {
    return TimeScale.convert(this.positions, this.times, position);
  }
}

// Gives each process, track and slice its height on the canvas.
function layOut(moments) {
  const layout = { titles: [], tracks: [], slices: [], height: AXIS_HEIGHT };
  for (const process of moments.shown) {
    layout.titles.push({ process, y: layout.height });
    layout.height += TITLE_HEIGHT;
    for (const track of process.tracks) {
      const enclosing = [];
      const lastOfLane = [];
      for (const [begin, length, label] of track.slices) {
        const [name, place, activity, remark, state] = moments.labels[label];
        while (enclosing.length && enclosing.at(-1) <= begin) enclosing.pop();
        const lane = Math.min(enclosing.length, MOST_DEPTH - 1);
        enclosing.push(begin + length);
        const slice = { process, begin, end: begin + length, name, place, activity, remark, state,
          y: layout.height + lane * LANE_HEIGHT };
        slice.previous = lastOfLane[lane];
        if (slice.previous) slice.previous.next = slice;
        lastOfLane[lane] = slice;
        layout.slices.push(slice);
      }
      layout.tracks.push({ name: track.name, y: layout.height });
      layout.height += lastOfLane.length * LANE_HEIGHT + 3;
    }
    layout.height += 6;
  }
  return layout;
}

class Timeline {
  constructor(moments) {
    this.layout = layOut(moments);
    this.canvas = element("canvas", { role: "img", "aria-label": "Timeline of each process's last calls" });
    this.canvas.style.height = `${this.layout.height}px`;
    this.rescale(true);
    this.listen();
  }

  rescale(shorten) {
    this.scale = new TimeScale(this.layout.slices, shorten);
    this.showEnd();
  }

  // From a few events before each process's marked collective, or else before its end.
  showEnd() {
    const starts = groupBy(this.layout.slices, (slice) => slice.process).map((slices) => {
      slices.sort((a, b) => a.begin - b.begin);
      const marked = slices.findIndex((slice) => slice.state === "marked");
      return slices[Math.max((marked < 0 ? slices.length : marked) - SLICES_AT_FIRST, 0)].begin;
    });
    this.show(this.scale.position(Math.min(...starts)), this.scale.length);
  }

  show(from, to) {
    const margin = Math.max(to - from, 1) * 0.015;
    [this.from, this.to] = [from - margin, to + margin];
    this.draw();
  }

  zoom(factor, fraction = 0.5) {
    const span = Math.min(Math.max((this.to - this.from) * factor, 50), this.scale.length * 1.03);
    this.from += (this.to - this.from - span) * fraction;
    this.to = this.from + span;
    this.pan(0);
  }

  pan(pixels) {
    const span = this.to - this.from;
    const wanted = this.from - (pixels / this.plotWidth) * span;
    this.from = Math.max(Math.min(wanted, this.scale.length - span * 0.985), -span * 0.015);
    this.to = this.from + span;
    this.draw();
  }

  get gutter() {
    return Math.min(290, this.canvas.clientWidth * 0.35);
  }
  get plotWidth() {
    return this.canvas.clientWidth - this.gutter;
  }
  x(time) {
    return this.gutter + ((this.scale.position(time) - this.from) / (this.to - this.from)) * this.plotWidth;
  }

  listen() {
    const { canvas } = this;
    new ResizeObserver(() => this.draw()).observe(canvas);
    document.addEventListener("themechange", () => this.draw());
    canvas.addEventListener("pointermove", (event) => event.buttons === 1 && this.pan(event.movementX));
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(event.deltaY > 0 ? 1.25 : 0.8, Math.max(event.offsetX - this.gutter, 0) / this.plotWidth);
    }, { passive: false });
    explainOnHover(canvas, ({ offsetX, offsetY }) => this.linesAt(offsetX, offsetY));
  }

  linesAt(x, y) {
    const inLane = (item) => y >= item.y && y < item.y + LANE_HEIGHT;
    if (x < this.gutter) return this.layout.tracks.filter(inLane).map((track) => [track.name])[0];
    const distance = (slice) => Math.max(this.x(slice.begin) - x, x - this.x(slice.end), 0);
    const [slice] = this.layout.slices.filter((slice) => inLane(slice) && distance(slice) < 6)
      .sort((a, b) => (a.state === "done") - (b.state === "done") || distance(a) - distance(b));
    if (!slice) return null;
    const where = slice.activity === "kernel-run" ? "on the GPU" : "on the host";
    const length = `${slice.state === "open" ? "at least " : ""}${duration(slice.end - slice.begin)} ${where}`;
    return [slice.name, slice.place, slice.end > slice.begin && length, slice.remark,
      `${slice.process.name}, ${duration(this.scale.times.at(-1) - slice.begin)} before the end`];
  }

  draw() {
    const { canvas, layout } = this;
    if (!canvas.clientWidth) return;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = layout.height * devicePixelRatio;
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.textBaseline = "middle";
    this.style = getComputedStyle(canvas);
    this.drawAxis();
    for (const onTop of [false, true]) {
      for (const slice of layout.slices) if ((slice.state === "marked") === onTop) this.drawSlice(slice);
    }
    for (const { name, y } of layout.tracks) this.text(name, 10, y + LANE_HEIGHT / 2, this.gutter - 18, "muted");
    for (const { process, y } of layout.titles) {
      this.box(0, y, canvas.clientWidth, 1, "line");
      this.text(`${process.name} on ${process.host} ${process.ending}`, 0, y + TITLE_HEIGHT / 2 + 1, canvas.clientWidth,
        process.role === "culprit" ? "culprit" : "text", "600 13px");
    }
  }

  drawAxis() {
    const right = this.canvas.clientWidth;
    for (const [begin, end] of this.scale.shortened) {
      const [from, to] = [Math.max(this.x(begin), this.gutter), Math.min(this.x(end), right)];
      if (to - from > 8) this.box(from, AXIS_HEIGHT, to - from, this.layout.height, "sunken");
    }
    const count = Math.max(1, Math.floor(this.plotWidth / 120));
    const ages = Array.from({ length: count }, (_, i) => {
      const position = Math.max(this.from + (i / count) * (this.to - this.from), 0);
      return Math.max(this.scale.times.at(-1) - this.scale.time(position), 0);
    });
    // As many digits as it takes to tell the ticks apart.
    const digits = [3, 4, 5, 6, 7].find((n) => new Set(ages.map((age) => duration(age, n))).size === count) ?? 8;
    ages.forEach((age, i) => {
      const x = this.gutter + (i / count) * this.plotWidth;
      this.box(x, 6, 1, AXIS_HEIGHT - 6, "line");
      this.text(`−${duration(age, digits)}`, x + 5, 13, 110, "muted");
    });
    this.text("time before the end", 0, 13, this.gutter, "muted");
  }

  drawSlice(slice) {
    const [begin, end] = [this.x(slice.begin), this.x(slice.end)];
    if (end < this.gutter || begin > this.canvas.clientWidth) return;
    const left = Math.max(begin, this.gutter);
    const width = Math.max(Math.min(end, this.canvas.clientWidth) - left - 0.5, 2.5);
    const middle = slice.y + LANE_HEIGHT / 2;
    if (slice.state === "marked") this.box(left - 2, slice.y - 1, width + 4, LANE_HEIGHT + 2, "culprit");
    this.box(left, slice.y + 1, width, LANE_HEIGHT - 2, slice.state === "failed" ? "exception" : slice.activity);
    if (slice.state === "open") this.box(left, slice.y + LANE_HEIGHT - 3, width, 2, "culprit");
    const troubled = slice.state === "open" || slice.state === "failed";
    const length = slice.end - slice.begin >= 1e8 && duration(slice.end - slice.begin);
    const label = [slice.name, troubled && slice.remark, length].filter(Boolean).join(", ");
    if (width > 60) return this.text(label, left + 6, middle, width - 9, "on-slice");
    // Otherwise beside it, if there is room.
    const colour = slice.state !== "done" || slice.activity === "exception" ? "culprit" : "muted";
    const nextBegin = slice.next ? this.x(slice.next.begin) : Infinity;
    const after = Math.min(nextBegin, this.canvas.clientWidth) - left - width - 12;
    const before = left - this.gutter - 12;
    const isFirst = !slice.previous || this.x(slice.previous.end) < this.gutter;
    if (isFirst && colour === "culprit" && before > Math.max(after, 70)) {
      this.pen.textAlign = "right";
      this.text(label, left - 6, middle, before, colour);
      this.pen.textAlign = "left";
    } else if (after > 70) {
      this.text(label, left + width + 6, middle, after, colour);
    }
  }

  box(x, y, width, height, colour) {
    this.pen.fillStyle = this.style.getPropertyValue(`--${colour}`);
    this.pen.fillRect(x, y, width, height);
  }

  text(text, x, y, room, colour, font = "11.5px") {
    this.pen.font = `${font} ${this.style.fontFamily}`;
    this.pen.fillStyle = this.style.getPropertyValue(`--${colour}`);
    const needed = this.pen.measureText(text).width;
    const fitting = Math.max(Math.floor((text.length * room) / needed) - 2, 1);
    this.pen.fillText(needed <= room ? text : `${text.slice(0, fitting)}…`, x, y, room);
  }
}

function timelineSection({ moments }) {
  if (!moments.shown.some((process) => process.tracks.length)) return null;
  const timeline = new Timeline(moments);
  const present = new Set(moments.labels.map((label) => (label[4] === "failed" ? "exception" : label[2])));
  const button = (text, click) => element("button", { click }, text);
  const lead = [
    present.has("kernel-run")
      ? "Tracks marked GPU show when kernels ran. All others show when the host made each call."
      : "When the host made each call. These are not GPU times: the GPU does the work later.",
    moments.labels.some((label) => label[4] === "marked") && "The collective that the grid marks is outlined in red.",
    moments.total > moments.shown.length &&
      `This is ${moments.shown.length} of ${grouped(moments.total)} processes; \`gputrace export\` gives all.`,
    ...moments.problems,
  ];
  return section("timeline", "The last moments", prose(lead.filter(Boolean).join(" ")),
    element("div.card",
      element("div.tools",
        button("Zoom in", () => timeline.zoom(0.5, 0.985)), button("Zoom out", () => timeline.zoom(2, 0.985)),
        button("End", () => timeline.showEnd()), button("All", () => timeline.show(0, timeline.scale.length)),
        option("Shorten quiet stretches (shaded)", (checked) => timeline.rescale(checked)),
        element("span.muted", "Drag to move, Ctrl and scroll to zoom")),
      timeline.canvas),
    legend(Object.keys(ACTIVITIES).filter((name) => present.has(name))
      .map((name) => [`slice.${name}`, ACTIVITIES[name]])));
}
