// Draws line charts that can be read by pointer or by keyboard.
// A point is {step, value, half, note}: `half` is half of its 95% interval, and `note` says what
// it is a mean of. In the page's data, a point is a list of those four.
const [WIDTH, LEFT, RIGHT, TOP, BOTTOM] = [320, 42, 308, 10, 128];

// Returns a round distance between an axis's ticks, which gives it about four.
function tickGap(range) {
  const rough = range / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  return unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
}

// Returns the multiples of `gap`, from the last one at or below `low` to the first at or above `high`.
function ticks(low, high, gap) {
  const first = Math.floor(low / gap + 1e-6);
  const last = Math.ceil(high / gap - 1e-6);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * gap);
}

const tickLabel = (value) =>
  Math.abs(value) >= 1e4 ? value.toLocaleString("en", { notation: "compact" }) : short(value);
const hasValue = (point) => point?.value != null;

// Splits a line's points into unbroken stretches. A step with no value is a gap.
function stretches(points) {
  const pieces = [[]];
  for (const point of points) {
    if (hasValue(point)) pieces.at(-1).push(point);
    else pieces.push([]);
  }
  return pieces.filter((piece) => piece.length);
}

// Draws the axes and the lines. Returns the picture, its steps, the function `x` from a step to its
// position, and the function `mark`, which puts the cursor on a step.
function plot(lines, edits) {
  const allPoints = lines.flatMap((line) => line.points);
  const steps = [...new Set(allPoints.map((point) => point.step))].sort((a, b) => a - b);
  const lastStep = Math.max(1, steps.at(-1));
  // The axis holds 0 and the values. The interval of a few seeds may be far wider, and is cut off.
  const values = allPoints.filter(hasValue).map((point) => point.value);
  const lowest = Math.min(0, ...values);
  const highest = values.some(Boolean) ? Math.max(0, ...values) : 1;
  const valueTicks = ticks(lowest, highest, tickGap(highest - lowest));
  const stepTicks = ticks(0, lastStep, Math.max(1, tickGap(lastStep))).filter((step) => step <= lastStep);

  const x = (step) => LEFT + (step / lastStep) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - valueTicks[0]) / (valueTicks.at(-1) - valueTicks[0])) * (BOTTOM - TOP);
  // `side` is 1 for the top of the interval, -1 for its bottom, and 0 for the value.
  const path = (points, side) => points.map(({ step, value, half }) => `${x(step)},${y(value + side * (half ?? 0))}`);
  const dot = ({ step, value }, ink) => svg("circle", { cx: x(step), cy: y(value), r: 2.5, fill: ink });
  const upright = (step, kind) => svg("line", { class: kind, x1: x(step), x2: x(step), y1: TOP, y2: BOTTOM });

  const bands = ({ points, ink }) => stretches(points).map((stretch) =>
    svg("polygon", { points: [...path(stretch, 1), ...path(stretch, -1).reverse()].join(" "), fill: ink, opacity: 0.15 }));

  const drawnShapes = [];
  function stroke({ points, ink }) {
    // A line that mostly lies on others is dashed, so that they show through.
    const shape = path(points.filter(hasValue), 0);
    const beneath = drawnShapes.filter((other) => shape.filter((at) => other.has(at)).length > shape.length / 2).length;
    const dashes = `${6 / (beneath || 1)} ${6 * beneath}`;
    drawnShapes.push(new Set(shape));
    return stretches(points).map((stretch) => [
      svg("polyline", { points: path(stretch, 0).join(" "), stroke: ink, "stroke-dasharray": dashes }),
      (points.length < 16 || stretch.length === 1) && stretch.map((point) => dot(point, ink)),
    ]);
  }

  const cursor = svg("g", {});
  const picture = svg("svg", { viewBox: `0 0 ${WIDTH} 156`, "aria-hidden": true },
    valueTicks.map((value) => [
      svg("line", { x1: LEFT, x2: RIGHT, y1: y(value), y2: y(value), stroke: "#e9ecf3" }),
      svg("text", { class: "y", x: LEFT - 5, y: y(value) + 3, "text-anchor": "end" }, tickLabel(value)),
    ]),
    stepTicks.map((step) => svg("text", { x: x(step), y: 141, "text-anchor": "middle" }, tickLabel(step))),
    svg("text", { x: (LEFT + RIGHT) / 2, y: 153, "text-anchor": "middle" }, "step"),
    edits.filter((step) => step <= lastStep).map((step) => upright(step, "edit")),
    // An inner picture clips what it holds.
    svg("svg", { y: TOP, width: WIDTH, height: BOTTOM - TOP, viewBox: `0 ${TOP} ${WIDTH} ${BOTTOM - TOP}` }, lines.map(bands)),
    lines.map(stroke),
    cursor);

  const mark = (step) => refill(cursor, step != null && [
    upright(step, "cursor"),
    lines.map(({ points, ink }) =>
      points.filter((point) => point.step === step && hasValue(point)).map((point) => dot(point, ink))),
  ]);
  return { picture, steps, x, mark };
}

// Returns a card with a chart and its legend, or null if no line has a value.
// `series` is a list of [name, points], and `edits` are the steps before which the code was edited.
function chart(title, series, edits = [], colour = (name, index) => nthColour(index)) {
  const lines = series
    .map(([name, points]) => ({ name, points: points.map(([step, value, half, note]) => ({ step, value, half, note })) }))
    .filter(({ points }) => points.some(hasValue))
    .map((line, index) => ({ ...line, ink: colour(line.name, index), readout: el("b", {}) }));
  if (!lines.length) return null;
  let lineAlone = null;
  let chosenStep = null;
  let drawn;
  const caption = el("div", {});
  const frame = el("div", {
    class: "plot", tabindex: 0, role: "group", "aria-label": `${title}. The arrow keys pick a step.`,
    pointermove: readAtPointer, pointerdown: readAtPointer, keydown: moveByKey,
    pointerleave: () => document.activeElement === frame || read(null),
    focus: () => read(chosenStep ?? drawn.steps.at(-1)), blur: () => read(null),
  });
  const buttons = lines.map((line) => el("button",
    { title: "Show this line alone, or all again", click: () => draw(lineAlone === line ? null : line) },
    el("i", { style: `background:${line.ink}` }), line.name, " ", line.readout));

  function draw(onlyLine) {
    lineAlone = onlyLine;
    drawn = plot(lineAlone ? [lineAlone] : lines, edits);
    refill(frame, drawn.picture);
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", !lineAlone || lineAlone === lines[index]));
    read(null);
  }

  function editNote(step) {
    if (step == null) return edits.length > 0 && "dotted line: code edited";
    const previousStep = drawn.steps[drawn.steps.indexOf(step) - 1] ?? -1;
    const recent = edits.filter((edit) => previousStep < edit && edit <= step);
    return recent.length > 0 && `code edited before step ${recent.join(", ")}`;
  }

  // Shows each line's value at a step in the legend, or with null its latest value.
  function read(step) {
    chosenStep = step;
    drawn.mark(step);
    const isWanted = step == null ? hasValue : (point) => point.step === step;
    const points = lines.map((line) => line.points.findLast(isWanted));
    const captionStep = step ?? Math.max(...points.map((point) => point.step));
    const notes = [...new Set(points.filter(hasValue).map((point) => point.note))];
    const shareOneNote = notes.length === 1;
    caption.textContent = dotted(`${step == null ? "Latest, at" : "At"} step ${captionStep}`, shareOneNote && notes[0],
      points.some((point) => point?.half != null) && "\u00b1 is the 95% interval", editNote(step));

    function readout(point) {
      if (!hasValue(point)) return "no value";
      const interval = point.half == null ? "" : ` \u00b1 ${short(point.half)}`;
      return dotted(short(point.value) + interval, point.step !== captionStep && `step ${point.step}`, !shareOneNote && point.note);
    }
    lines.forEach((line, index) => refill(line.readout, wholeWords(readout(points[index]))));
  }

  function readAtPointer(event) {
    const box = drawn.picture.getBoundingClientRect();
    const distance = (step) => Math.abs(drawn.x(step) - ((event.clientX - box.left) / box.width) * WIDTH);
    read(drawn.steps.reduce((nearest, step) => (distance(step) < distance(nearest) ? step : nearest)));
  }

  function moveByKey(event) {
    const { steps } = drawn;
    const now = chosenStep == null ? steps.length : steps.indexOf(chosenStep);
    const next = { ArrowLeft: now - 1, ArrowRight: now + 1, PageUp: now - 10, PageDown: now + 10, Home: 0, End: Infinity }[event.key];
    if (next === undefined || event.altKey) return;
    event.preventDefault();
    read(steps[Math.max(0, Math.min(next, steps.length - 1))]);
  }

  draw(null);
  return el("div", { class: "card chart" }, el("h3", {}, title), frame,
    el("div", { class: "legend", "aria-live": "polite" }, caption, buttons));
}
