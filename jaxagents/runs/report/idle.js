// Shows where a run's time went: to compiling, and to waits of the sampler and the learner.
const WAITS_FOR = {
  rollout: "episodes", hosts: "other hosts", credit: "work on the host",
  tools: "tools", teams: "the teams' Python", update: "new weights",
};
const waitsFor = (cause) => WAITS_FOR[cause] ?? cause;

// Returns how long compiling took, such as "42.1 s", with "about" before an estimate.
const compileTime = ({ seconds, wasLogged }) => (wasLogged ? "" : "about ") + duration(seconds);

// Returns a card that says how much of the run's `totalSeconds` went to compiling, and in which steps.
function compileCard(compiling, totalSeconds) {
  const { seconds, wasLogged, steps } = compiling;
  const which = steps.length > 8 ? counted(steps.length, "step") : `step${steps.length > 1 ? "s" : ""} ${steps.join(", ")}`;
  const title = seconds == null
    ? "The time of compiling is unknown"
    : `Compiling took ${compileTime(compiling)} of ${duration(totalSeconds)}`;
  return el("div", { class: "card", id: "compiling" }, el("h3", {}, title), el("div", { class: "faint" },
    !wasLogged && "This run did not log it. ",
    !wasLogged && seconds != null && "The estimate is the time of step 1 beyond that of the median step. ",
    steps.length > 0 && `Idle time and the seconds in each phase leave out ${which}, which compiled.`));
}

// Returns the idle time of the sampler or the learner: totals by cause, longest first, and a chart.
function idleTime({ side, steps, seconds, causes }, lines, edits) {
  const waits = Object.entries(causes).map(([cause, idle]) => [waitsFor(cause), idle]);
  const ink = (name) => nthColour(waits.findIndex(([other]) => other === name));
  const longestFirst = waits.toSorted((a, b) => b[1] - a[1]);
  const totalIdle = waits.reduce((sum, [, idle]) => sum + idle, 0);
  const share = (idle) => `${((100 * idle) / seconds).toFixed(1)}%`;
  const label = (name) => el("span", {}, el("i", { style: `background:${ink(name)}` }), wholeWords(name));
  const card = table(`${side}-idle`, [["Waiting for", "Time", "Share"],
    ...longestFirst.map(([name, idle]) => [label(name), duration(idle), share(idle)])]);
  card.prepend(
    el("h3", {}, `The ${side} sat idle for ${share(totalIdle)} of ${duration(seconds)}, over ${counted(steps, "step")}`),
    el("div", { class: "bar", "aria-hidden": true },
      longestFirst.map(([name, idle]) => el("span", { style: `width:${share(idle)};background:${ink(name)}` }))));
  return el("div", { class: "idle" }, card,
    chart(`Idle seconds of the ${side} in each step`, lines.map(([cause, points]) => [waitsFor(cause), points]), edits, ink));
}
