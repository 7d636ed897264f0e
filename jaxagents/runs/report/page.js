// Lays out the page of a run or of a comparison, from the data that content.py has put into it.
const data = JSON.parse(document.getElementById("data").textContent);
const plusMinus = (value, half) => (value == null ? "" : `${value.toFixed(3)} \u00b1 ${half?.toFixed(3) ?? "?"}`);

// Returns [name, points] for each metric that matches. The pattern's first group is the name.
function curves(pattern) {
  return Object.entries(data.curves).flatMap(([metric, points]) => {
    const match = metric.match(pattern);
    return match ? [[match[1], points]] : [];
  });
}
const metricChart = (title, pattern) => chart(title, curves(pattern), data.edits);

function scoreTable() {
  const scoreAt = ([step, value, half, lost]) => `${plusMinus(value, half)} at step ${step}${lost ? `, with ${lost}` : ""}`;
  const rows = data.scores.map(({ name, points, gain, latest: { metric, sampled, trimmed, n, left_out: leftOut } }) => [
    name, dotted(metric, sampled ? "sampled" : "greedy", trimmed && `${counted(trimmed, "prompt")} trimmed`),
    leftOut ? `${n}, and ${leftOut} left out as training questions` : n,
    scoreAt(points[0]), scoreAt(points.at(-1)), gain ? plusMinus(...gain) : "none",
  ]);
  return rows.length > 0 && [
    table("scores", [["Data", "Metric", "Questions scored", "First", "Latest", "Gain since step 0"], ...rows]),
    aside("\u00b1 is the 95% interval over questions. A gain is paired by question, and needs a step 0 that was scored the same way."),
  ];
}

const scoreSection = () => section("score", "Score",
  grid("wide",
    chart("Evaluation score", data.scores.map(({ name, points }) => [name, points]), data.edits),
    metricChart("Training reward", /^(reward)$/),
    metricChart("Parts of the reward", /^reward\/(.+)/),
    chart("Loss of the warm start", Object.entries(data.warmStart))),
  scoreTable());

const diagnosisSection = (caption, rows) => section("diagnosis", "Which role is learning",
  table("diagnosis", rows),
  aside(caption, " Influence is the role's share of the outcome's variance, and is unknown if its interval covers most of 0 to 1. ",
    "Headroom is the gain from the best of its replies. ",
    "Contribution is what the team loses when that role goes back to step 0. \u00b1 is the 95% interval."));

// The title of the chart of each metric `roles/ROLE/KIND`, by its kind.
const ROLE_CHARTS = {
  reward: "Reward", entropy: "Entropy, nats a token", kl: "KL to the reference, nats a token",
  reply_tokens: "Tokens in a reply", valid: "Share of valid replies", flat_groups: "Share of flat groups",
  outcome: "Outcome in the game", clipped: "Share of tokens clipped",
};

function rolesSection() {
  // A local reward, `roles/ROLE/reward/NAME`, may have the name of a kind.
  const charts = Object.entries(ROLE_CHARTS).map(([kind, title]) =>
    [title, curves(new RegExp(`^roles/(.+)(?<!/reward)/${kind}$`))]);
  const roles = [...new Set(charts.flatMap(([, lines]) => lines.map(([role]) => role)))];
  return roles.length > 0 && section("roles", "Roles",
    picked([{ id: "role", label: "Role", options: [["", "all"], ...roles.map((role) => [role, role])] }], (pickedRole) =>
      grid("wide", charts.map(([title, lines]) =>
        chart(title, lines.filter(([role]) => !pickedRole || role === pickedRole), data.edits, colourOf)))));
}

const stepSection = () => section("step", "The step", grid("",
  metricChart("Seconds in each phase", /^time\/(?!step|compile|\w+_idle\/)(.+)/),
  metricChart("Tokens", /^tokens\/(prompt|prefilled|decoded|trained|padding)$/),
  metricChart("Gradient norm", /^(grad_norm|critic\/grad_norm)$/),
  metricChart("Episodes that failed or were excluded", /^(failed|excluded)$/),
  metricChart("Returns that the critic explains", /^critic\/(explained)$/)));

function timeSection() {
  const sides = data.idle.map((idle) => idleTime(idle, curves(new RegExp(`^time/${idle.side}_idle/(.+)`)), data.edits));
  return data.seconds > 0 && section("time", "Where the time went",
    compileCard(data.compiling, data.seconds),
    grid("wide", sides),
    grid("",
      data.compiling.steps.length > 1 && metricChart("Seconds of compiling", /^time\/(compile)$/),
      metricChart("Lag, in steps", /^(lag)$/),
      metricChart("Ratio that corrects for the lag", /^lag\/(ratio)$/),
      metricChart("Share clipped under the lag", /^lag\/(clipped)$/)));
}

const settingsSection = (caption, ...more) =>
  section("settings", "Settings", aside(caption), table("settings", data.settings), more);

const runSections = () => [
  scoreSection(),
  data.diagnosis && diagnosisSection(...data.diagnosis),
  creditSection(data.trees, data.totals),
  rolesSection(),
  beforeAndAfterSection(data.ends),
  stepSection(),
  timeSection(),
  settingsSection("What differs from the defaults.",
    el("details", {}, el("summary", {}, "The whole config"), el("pre", {}, JSON.stringify(data.config, null, 2)))),
];

function runSummary() {
  const compiling = data.compiling.seconds ? `, with ${compileTime(data.compiling)} of compiling` : "";
  return el("div", { class: "faint", id: "summary" }, dotted(data.config.model.name,
    data.unfinished ? `unfinished, at ${data.unfinished}` : counted(data.steps, "step"),
    counted(data.tokens, "token"), duration(data.seconds) + compiling));
}

function comparisonSections() {
  const armChart = (title, kind) => chart(title, data.arms.map((arm) => [arm.name, arm[kind]]), data.edits, colourOf);
  const [headings, ...runs] = data.runs;
  const linkedRuns = runs.map(([arm, seed, score, folder], index) =>
    [arm, seed, el("a", { href: data.links[index] }, wholeWords(score)), folder]);
  return [
    section("comparison", "Comparison",
      data.verdicts.map((verdict) => el("p", { class: "verdict" }, wholeWords(verdict))),
      table("comparison", data.table),
      aside(data.caption),
      grid("wide",
        armChart(data.measure ? `Evaluation score: ${data.measure}` : "Evaluation score", "score"),
        armChart("Training reward", "reward")),
      // Every seed may have warnings, which above the verdict would push it out of view.
      data.warnings.map(warning)),
    section("runs", "Runs", aside("Each score links to the page of its run."), table("runs", [headings, ...linkedRuns])),
    settingsSection("What differs between the arms."),
  ];
}

// A link would replace all that the address holds, so a section has a button.
function sectionButton(target) {
  function click() {
    rememberPlace(target);
    goTo(target);
  }
  return el("button", { click }, target.querySelector("h2").textContent);
}

const sections = shown(data.arms ? comparisonSections() : runSections());
const addressNotice = el("div", {});
refill(document.querySelector("main"),
  data.comparison && el("a", { href: data.comparison }, "Back to the comparison"),
  el("h1", {}, wholeWords(data.title)),
  !data.arms && runSummary(),
  el("nav", {}, sections.map(sectionButton)),
  addressNotice,
  !data.arms && data.warnings.map(warning),
  sections);
fitTables();
history.scrollRestoration = "manual";  // The address says where to scroll.
followAddress(addressNotice);
addEventListener("resize", fitTables);
addEventListener("hashchange", () => followAddress(addressNotice));
addEventListener("scroll", followScrolling);
