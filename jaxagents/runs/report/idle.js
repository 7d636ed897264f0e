const WAITS_FOR = {
  rollout: "episodes", hosts: "other hosts", credit: "work on the host",
  tools: "tools", teams: "the teams' Python", update: "new weights",
};
const waitsFor = (cause) => WAITS_FOR[cause] ?? cause;
const duration = (seconds) =>
  seconds < 120 ? `${short(seconds)} s` : seconds < 7200 ? `${short(seconds / 60)} min` : `${short(seconds / 3600)} h`;

// One side's totals, longest first, above its curves.
function idleTime({ side, steps, seconds, causes }, lines, edits) {
  const waits = Object.entries(causes).map(([cause, idle]) => [waitsFor(cause), idle]);
  const ink = (name) => PALETTE[waits.findIndex(([other]) => other === name) % PALETTE.length];
  const longest = waits.toSorted((a, b) => b[1] - a[1]), total = waits.reduce((sum, [, idle]) => sum + idle, 0);
  const share = (idle) => `${((100 * idle) / seconds).toFixed(1)}%`;
  const card = table(`${side}-idle`, [["Waiting for", "Time", "Share"],
    ...longest.map(([name, idle]) => [name, duration(idle), share(idle)])]);
  card.querySelectorAll("td:first-child").forEach((cell, n) =>
    cell.prepend(el("i", { style: `background:${ink(longest[n][0])}` })));
  card.prepend(
    el("h3", {}, `The ${side} sat idle for ${share(total)} of ${duration(seconds)}, over ${counted(steps, "step")}`),
    el("div", { class: "bar", "aria-hidden": true },
      longest.map(([name, idle]) => el("span", { style: `width:${share(idle)};background:${ink(name)}` }))));
  return el("div", { class: "idle" }, card,
    chart(`Idle seconds of the ${side} in each step`, lines.map(([cause, points]) => [waitsFor(cause), points]), edits, ink));
}
