// The saved trees: those of a training step, and held-out questions before and after.
const OUTCOMES = {
  all: ["any", () => true],
  failed: ["failed", (episode) => episode.status === "failed"],
  excluded: ["excluded", (episode) => episode.status === "excluded"],
  rewarded: ["finished, above 0", (episode) => episode.status === "done" && episode.outcome > 0],
  unrewarded: ["finished, 0 or below", (episode) => episode.status === "done" && !(episode.outcome > 0)],
};
const goldOf = (tree) => tree.task.answers.join(" | ");
const episodesOf = (trees, outcome) => trees.flatMap((tree) => tree.episodes).filter(OUTCOMES[outcome][1]);

// The cards of one step's trees. A group can reach across them.
function treeCards(trees, outcome) {
  const groups = new Map();
  for (const { group } of trees.flatMap((tree) => tree.calls)) {
    if (group == null) continue;
    if (!groups.has(group)) groups.set(group, { number: groups.size + 1, size: 0, mark: () => mark(group) });
    groups.get(group).size++;
  }
  let marked = null;
  const cards = trees.filter((tree) => episodesOf([tree], outcome).length).map((tree) => {
    const episodes = episodesOf([tree], outcome), hidden = tree.episodes.length - episodes.length;
    const node = el("details", { class: "tree", toggle: () => node.open && open() }, el("summary", {},
      el("b", {}, tree.task.question.slice(0, 300)), " ",
      el("span", { class: "faint" }, dotted(goldOf(tree) && `gold: ${goldOf(tree).slice(0, 120)}`,
        `outcomes: ${tree.episodes.map(outcomeOf).join(", ")}`, hidden && `${hidden} hidden by the filter`))));
    function open() {
      node.open = true;
      if (node.children.length < 2) node.append(drawTree(tree, episodes, groups));
    }
    return { tree, node, open };
  });

  function mark(group) {
    marked = marked === group ? null : group;
    for (const { tree, node, open } of cards) {
      if (marked != null && tree.calls.some((call) => call.group === marked)) open();
      for (const button of node.querySelectorAll("button.group")) {
        button.setAttribute("aria-pressed", Number(button.value) === groups.get(marked)?.number);
      }
    }
  }

  cards[0]?.open();
  return cards.length ? cards.map((card) => card.node) : aside("No saved episode of this step has that outcome.");
}

function explorer(trees, totals) {
  const steps = Object.keys(trees).map((step) => {
    const failed = episodesOf(trees[step], "failed").length;
    return [step, failed ? `${step} (${failed} failed)` : step];
  });
  const saved = (step) => {
    const { episodes, failed } = totals[step] ?? {};
    return episodes != null && aside(
      `${episodesOf(trees[step], "all").length} of this step's ${counted(episodes, "episode")} were saved`,
      failed > 0 && `, with ${episodesOf(trees[step], "failed").length} of the ${failed} that failed`, ".");
  };
  return steps.length > 0 && [
    heading("Who got the credit"),
    aside("Tokens are shaded by advantage: green is made more likely, and red less. Under a teacher, that is its ",
      "opinion of each token. A group's calls are compared with each other: press its button to mark them."),
    picked([
      { id: "step", label: "Step", options: steps, usual: steps[steps.length >> 1][0] },
      { id: "outcome", label: "Outcome", options: Object.entries(OUTCOMES).map(([key, [text]]) => [key, text]) },
    ], (step, outcome) => [saved(step), treeCards(trees[step], outcome)]),
  ];
}

function changeOf([before], [after], alike) {
  if (alike && before.status !== "excluded" && after.status !== "excluded" && before.outcome !== after.outcome) {
    return after.outcome > before.outcome ? "changed: better" : "changed: worse";
  }
  return before.result === after.result && before.status === after.status ? "same answer" : "changed: another answer";
}

function beforeAndAfter({ trees, questions, alike }) {
  const [first, last] = Object.keys(trees);
  const same = (tree) => trees[first].find((other) => JSON.stringify(other.task) === JSON.stringify(tree.task));
  const pairs = (last ? trees[last].filter(same) : []).map((after) =>
    ({ before: same(after), after, change: changeOf(same(after).episodes, after.episodes, alike) }));
  const side = (step, tree) => el("div", { class: "card" }, el("h3", {}, `Step ${step}`), drawTree(tree, tree.episodes));
  const options = pairs.map(({ after, change }, n) => [String(n + 1), `[${change}] ${after.task.question.slice(0, 120)}`]);
  const usual = String(Math.max(0, pairs.findIndex(({ change }) => change.startsWith("changed"))) + 1);
  return pairs.length > 0 && [
    heading("Before and after"),
    aside(`These are ${pairs.length} of ${counted(questions, "evaluation question")}: the first of each set, sampled once.`,
      !alike && " The two steps were scored in different ways, so their outcomes do not compare."),
    picked([{ id: "question", label: "Question", options, usual }], (number) => {
      const { before, after, change } = pairs[number - 1];
      return [
        el("div", { class: "card question" }, el("pre", {}, after.task.question),
          el("div", { class: "faint" }, dotted(goldOf(after) && `gold: ${goldOf(after)}`, change))),
        grid("wide", side(first, before), side(last, after)),
      ];
    }),
  ];
}
