const data = JSON.parse(document.getElementById("data").textContent);
const grid = (kind, ...cards) => el("div", { class: `grid ${kind}` }, cards);
const heading = (text) => el("h2", {}, text);
const plusMinus = (value, error) =>
  value == null ? "" : `${value.toFixed(3)} \u00b1 ${(1.96 * error).toFixed(3)}`;

function curves(pattern) {
  return Object.entries(data.curves).flatMap(([name, points]) => {
    const found = name.match(pattern);
    return found ? [[found[1], points]] : [];
  });
}

const ROLE_CURVES = {
  reward: "Reward", entropy: "Entropy", kl: "KL to the reference", reply_tokens: "Reply tokens",
  valid: "Valid replies", flat_groups: "Flat groups",
};

function runPage() {
  const sets = [...new Set(data.evals.map((line) => line.dataset))];
  const linesOf = (name) => data.evals.filter((line) => line.dataset === name);
  const scores = sets.map((name) => {
    const [first, last] = [linesOf(name)[0], linesOf(name).at(-1)];
    return [name, last.metric, last.n, plusMinus(first.score, first.score_se),
      `${plusMinus(last.score, last.score_se)} at step ${last.step}`, plusMinus(last.gain, last.gain_se)];
  });
  return [
    heading("Score"),
    grid("wide",
      chart("Held-out score, with 95% intervals",
        sets.map((name) => [name, linesOf(name).map((l) => [l.step, l.score, 1.96 * l.score_se])])),
      chart("Training reward", curves(/^(reward)$/)),
      chart("Parts of the reward", curves(/^reward\/(.+)/))),
    sets.length > 0 && el("p", {}, table([["Data", "Metric", "Tasks", "At the start", "Latest", "Paired gain"], ...scores])),
    explorer(data.trees),
    heading("Roles"),
    grid("wide", Object.entries(ROLE_CURVES).map(([kind, title]) =>
      chart(title, curves(new RegExp(`^roles/(.+)(?<!/reward)/${kind}$`)), colourOf))),
    beforeAndAfter(data.evalTrees),
    heading("The step"),
    grid("",
      chart("Seconds in each phase", curves(/^time\/(?!step)(.+)/)),
      chart("Tokens", curves(/^tokens\/(prompt|prefilled|decoded|trained|padding)$/)),
      chart("Gradient norm", curves(/^(grad_norm|critic\/grad_norm)$/)),
      chart("Episodes lost", curves(/^(failed|excluded)$/)),
      chart("Returns that the critic explains", curves(/^critic\/(explained)$/))),
    el("p", {}, el("details", {}, el("summary", {}, "Config"), el("pre", {}, JSON.stringify(data.config, null, 2)))),
  ];
}

function comparisonPage() {
  const of = (kind) => Object.entries(data.arms).map(([name, arm]) => [name, arm[kind]]);
  return [
    heading("Comparison"),
    el("p", { class: "faint" }, "Means over seeds, with Student's 95% intervals. Differences are paired by seed."),
    table(data.table),
    el("p", {}),
    grid("wide", chart("Held-out score", of("score"), colourOf), chart("Training reward", of("reward"), colourOf)),
  ];
}

fill(document.querySelector("main"), {}, [
  el("h1", {}, data.title),
  data.config && el("div", { class: "faint" },
    `${data.config.model.name} \u00b7 ${data.steps} steps \u00b7 ${short(data.tokens)} tokens \u00b7 ${short(data.seconds / 60)} minutes`),
  data.warnings.map((text) => el("div", { class: "warning" }, text)),
  data.table ? comparisonPage() : runPage(),
]);
