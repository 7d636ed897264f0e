const data = JSON.parse(document.getElementById("data").textContent);
const plusMinus = (value, half) => (value == null ? "" : `${value.toFixed(3)} \u00b1 ${half?.toFixed(3) ?? "?"}`);

function curves(pattern) {
  return Object.entries(data.curves).flatMap(([name, points]) => {
    const found = name.match(pattern);
    return found ? [[found[1], points]] : [];
  });
}
const metricChart = (title, pattern) => chart(title, curves(pattern), data.edits);

const ROLE_CURVES = {
  reward: "Reward", entropy: "Entropy, nats a token", kl: "KL to the reference, nats a token",
  reply_tokens: "Tokens in a reply", valid: "Share of valid replies", flat_groups: "Share of flat groups",
  outcome: "Outcome in the game", clipped: "Share of tokens clipped",
};

function roles() {
  const kinds = Object.entries(ROLE_CURVES).map(([kind, title]) =>
    [title, curves(new RegExp(`^roles/(.+)(?<!/reward)/${kind}$`))]);
  const names = [...new Set(kinds.flatMap(([, lines]) => lines.map(([name]) => name)))];
  return names.length > 0 && [
    heading("Roles"),
    picked([{ id: "role", label: "Role", options: [["", "all"], ...names.map((name) => [name, name])] }], (role) =>
      grid("wide", kinds.map(([title, lines]) =>
        chart(title, lines.filter(([name]) => !role || name === role), data.edits, colourOf)))),
  ];
}

function scores() {
  const at = ([step, value, half, lost]) => `${plusMinus(value, half)} at step ${step}${lost ? `, with ${lost}` : ""}`;
  const rows = data.scores.map(({ name, metric, sampled, trimmed, n, leftOut, points, gain }) => [
    name, dotted(metric, sampled ? "sampled" : "greedy", trimmed ? `${counted(trimmed, "prompt")} trimmed` : ""),
    leftOut ? `${n}, and ${leftOut} left out as training questions` : n,
    at(points[0]), at(points.at(-1)), gain ? plusMinus(...gain) : "none",
  ]);
  return rows.length > 0 && [
    table("scores", [["Data", "Metric", "Questions scored", "First", "Latest", "Gain since step 0"], ...rows]),
    aside("\u00b1 is the 95% interval over questions. A gain is paired by question, and needs a step 0 that was scored the same way."),
  ];
}

const whichRole = (caption, rows) => [
  heading("Which role is learning"),
  table("diagnosis", rows),
  aside(caption, " Influence is the role's share of the outcome's variance. Headroom is the gain from the best of its replies. ",
    "Contribution is what the team loses when that role goes back to step 0. \u00b1 is the 95% interval."),
];

function whereTheTimeWent() {
  const sides = data.idle.map((idle) => idleTime(idle, curves(new RegExp(`^time/${idle.side}_idle/(.+)`)), data.edits));
  const lag = shown([
    metricChart("Lag, in steps", /^(lag)$/),
    metricChart("Ratio that corrects for the lag", /^lag\/(ratio)$/),
    metricChart("Share clipped under the lag", /^lag\/(clipped)$/),
  ]);
  return sides.length + lag.length > 0 && [heading("Where the time went"), grid("wide", sides), grid("", lag)];
}

const settings = (what, ...more) => [heading("Settings"), aside(what), table("settings", data.settings), more];

function runPage() {
  return [
    heading("Score"),
    grid("wide",
      chart("Evaluation score", data.scores.map(({ name, points }) => [name, points]), data.edits),
      metricChart("Training reward", /^(reward)$/),
      metricChart("Parts of the reward", /^reward\/(.+)/),
      chart("Loss of the warm start", Object.entries(data.warmStart))),
    scores(),
    data.diagnosis && whichRole(...data.diagnosis),
    explorer(data.trees, data.totals),
    roles(),
    beforeAndAfter(data.ends),
    heading("The step"),
    grid("",
      metricChart("Seconds in each phase", /^time\/(?!step|\w+_idle\/)(.+)/),
      metricChart("Tokens", /^tokens\/(prompt|prefilled|decoded|trained|padding)$/),
      metricChart("Gradient norm", /^(grad_norm|critic\/grad_norm)$/),
      metricChart("Episodes that failed or were excluded", /^(failed|excluded)$/),
      metricChart("Returns that the critic explains", /^critic\/(explained)$/)),
    whereTheTimeWent(),
    settings("What differs from the defaults.",
      el("details", {}, el("summary", {}, "The whole config"), el("pre", {}, JSON.stringify(data.config, null, 2)))),
  ];
}

function comparisonPage() {
  const armChart = (title, kind) =>
    chart(title, Object.entries(data.arms).map(([name, arm]) => [name, arm[kind]]), data.edits, colourOf);
  return [
    heading("Comparison"),
    table("comparison", data.table),
    aside("Means over seeds. \u00b1 is Student's 95% interval. Differences are paired by seed, and left out where two scores were taken in different ways."),
    grid("wide", armChart("Evaluation score", "score"), armChart("Training reward", "reward")),
    settings("What differs between the arms."),
  ];
}

const sections = el("div", {}, data.table ? comparisonPage() : runPage());
fill(document.querySelector("main"), {}, [
  el("h1", {}, data.title),
  data.config && el("div", { class: "faint" }, dotted(data.config.model.name, counted(data.steps, "step"),
    `${short(data.tokens)} tokens`, `${short(data.seconds / 60)} minutes`)),
  // Links would overwrite what the address holds.
  el("nav", {}, [...sections.querySelectorAll("h2")].map((h2) =>
    el("button", { click: () => h2.scrollIntoView() }, h2.textContent))),
  data.warnings.map((text) => el("div", { class: "warning" }, text)),
  sections,
]);
