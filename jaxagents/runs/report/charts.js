// A line is [name, points], and a point is [step, value, half an interval, what it is a mean of].
const [WIDTH, LEFT, RIGHT, TOP, BOTTOM] = [320, 42, 308, 10, 128];

function ticks(low, high) {
  const rough = (high - low) / 4, unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const found = [];
  for (let n = Math.ceil(low / gap); n * gap <= high; n++) found.push(n * gap);
  return found;
}

const hasValue = (point) => point?.[1] != null;

// A line is broken where a step has no value.
function stretches(points) {
  const found = [[]];
  for (const point of points) hasValue(point) ? found.at(-1).push(point) : found.push([]);
  return found.filter((stretch) => stretch.length);
}

function plot(lines, edits) {
  const all = lines.flatMap((line) => line.points), known = all.filter(hasValue);
  const last = Math.max(1, ...all.map((p) => p[0]));
  const low = Math.min(0, ...known.map((p) => p[1] - (p[2] ?? 0)));
  const top = Math.max(...known.map((p) => p[1] + (p[2] ?? 0))), high = top > low ? top : low + 1;
  const x = (step) => LEFT + (step / last) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - low) / (high - low)) * (BOTTOM - TOP);
  const path = (points, side) => points.map((p) => `${x(p[0])},${y(p[1] + side * (p[2] ?? 0))}`);
  const dot = (p, ink) => svg("circle", { cx: x(p[0]), cy: y(p[1]), r: 2.5, fill: ink });
  const upright = (step, kind) => svg("line", { class: kind, x1: x(step), x2: x(step), y1: TOP, y2: BOTTOM });
  const cursor = svg("g", {}), shapes = [];
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} 156`, "aria-hidden": true },
    ticks(low, high).map((value) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value), stroke: "#e9ecf3" }),
      svg("text", { class: "y", x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, short(value)),
    ]),
    ticks(0, last).filter(Number.isInteger).map((step) =>
      svg("text", { x: x(step), y: 141, "text-anchor": "middle" }, short(step))),
    svg("text", { x: (LEFT + RIGHT) / 2, y: 153, "text-anchor": "middle" }, "step"),
    edits.filter((step) => step <= last).map((step) => upright(step, "edit")),
    lines.map(({ points, ink }) => {
      // A line that mostly lies on others is dashed, so that they show through.
      const shape = path(points.filter(hasValue), 0);
      const beneath = shapes.filter((other) => shape.filter((at) => other.has(at)).length > shape.length / 2).length;
      shapes.push(new Set(shape));
      return stretches(points).map((some) => [
        svg("polygon", { points: [...path(some, 1), ...path(some, -1).reverse()].join(" "), fill: ink, opacity: 0.15 }),
        svg("polyline", { points: path(some, 0).join(" "), stroke: ink, "stroke-dasharray": `${6 / (beneath || 1)} ${6 * beneath}` }),
        (points.length < 16 || some.length === 1) && some.map((p) => dot(p, ink)),
      ]);
    }),
    cursor);
  const mark = (step) => refill(cursor, step != null && [
    upright(step, "cursor"),
    lines.map(({ points, ink }) => points.filter((p) => p[0] === step && hasValue(p)).map((p) => dot(p, ink))),
  ]);
  return { picture, x, mark, steps: [...new Set(all.map((p) => p[0]))].sort((a, b) => a - b) };
}

// `edits` are the steps before which the code was edited.
function chart(title, series, edits, colour = (name, index) => PALETTE[index % PALETTE.length]) {
  const lines = series.filter(([, points]) => points.some(hasValue))
    .map(([name, points], index) => ({ name, points, ink: colour(name, index), value: el("b", {}) }));
  if (!lines.length) return null;
  let alone = null, drawn, at = null;
  const caption = el("div", {});
  const frame = el("div", {
    class: "plot", tabindex: 0, role: "group", "aria-label": `${title}. The arrow keys pick a step.`,
    pointermove: point, pointerdown: point, keydown: move,
    pointerleave: () => document.activeElement === frame || read(null),
    focus: () => read(at ?? drawn.steps.at(-1)), blur: () => read(null),
  });
  const keys = lines.map((line) => el("button",
    { title: "Show this line alone, or all again", click: () => draw(alone === line ? null : line) },
    el("i", { style: `background:${line.ink}` }), line.name, " ", line.value));

  function draw(only) {
    alone = only;
    drawn = plot(alone ? [alone] : lines, edits);
    refill(frame, drawn.picture);
    keys.forEach((key, n) => key.setAttribute("aria-pressed", !alone || alone === lines[n]));
    read(null);
  }

  // With no step chosen, each line gives its latest value.
  function read(step) {
    drawn.mark((at = step));
    const points = lines.map((line) => line.points.findLast((p) => (step == null ? hasValue(p) : p[0] === step)));
    const named = step ?? Math.max(...points.map((p) => p[0]));
    const means = [...new Set(points.filter(hasValue).map((p) => p[3]))], shared = means.length === 1;
    const before = drawn.steps[drawn.steps.indexOf(step) - 1] ?? -1;
    const edited = edits.filter((edit) => step == null || (before < edit && edit <= step));
    caption.textContent = dotted(`${step == null ? "Latest, at" : "At"} step ${named}`, shared && means[0],
      points.some((p) => p?.[2] != null) && "\u00b1 is the 95% interval",
      edited.length > 0 && (step == null ? "dotted line: code edited" : `code edited before step ${edited.join(", ")}`));
    points.forEach((p, n) => (lines[n].value.textContent = !hasValue(p) ? "no value"
      : dotted(short(p[1]) + (p[2] == null ? "" : ` \u00b1 ${short(p[2])}`), p[0] !== named && `step ${p[0]}`, !shared && p[3])));
  }

  function point(event) {
    const box = drawn.picture.getBoundingClientRect();
    const away = (step) => Math.abs(drawn.x(step) - ((event.clientX - box.left) / box.width) * WIDTH);
    read(drawn.steps.reduce((best, step) => (away(step) < away(best) ? step : best)));
  }

  function move(event) {
    const { steps } = drawn, now = at == null ? steps.length : steps.indexOf(at);
    const next = { ArrowLeft: now - 1, ArrowRight: now + 1, PageUp: now - 10, PageDown: now + 10, Home: 0, End: Infinity }[event.key];
    if (next === undefined || event.altKey) return;
    event.preventDefault();
    read(steps[Math.max(0, Math.min(next, steps.length - 1))]);
  }

  draw(null);
  return el("div", { class: "card chart" }, el("h3", {}, title), frame,
    el("div", { class: "legend", "aria-live": "polite" }, caption, keys));
}
