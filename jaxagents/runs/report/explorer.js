// Shows the saved trees: those of a training step, and held-out questions before and after training.

// Each filter of episodes has a label and a test.
const OUTCOMES = {
  all: ["any", () => true],
  failed: ["failed", (episode) => episode.status === "failed"],
  excluded: ["excluded", (episode) => episode.status === "excluded"],
  rewarded: ["finished, above 0", (episode) => episode.status === "done" && episode.outcome > 0],
  unrewarded: ["finished, 0 or below", (episode) => episode.status === "done" && !(episode.outcome > 0)],
};
const goldOf = (tree) => tree.task.answers.join(" | ");
const episodesOf = (trees, outcome) => trees.flatMap((tree) => tree.episodes).filter(OUTCOMES[outcome][1]);

// Returns each group of a step by its key, with its number, its count of saved calls, how many of
// those the filter shows, and the function that marks them. A group can reach across trees.
function groupsOf(trees, outcome, mark) {
  const groups = new Map();
  for (const tree of trees) {
    const shownCalls = new Set(episodesOf([tree], outcome).flatMap((episode) => episode.calls));
    tree.calls.forEach(({ group }, index) => {
      if (group == null) return;
      if (!groups.has(group)) groups.set(group, { number: groups.size + 1, saved: 0, visible: 0, mark: () => mark(group) });
      groups.get(group).saved++;
      if (shownCalls.has(index)) groups.get(group).visible++;
    });
  }
  return groups;
}

// Returns a tree's card, with the function that opens it. The tree is drawn when it first opens.
function treeCard(tree, number, episodes, groups) {
  const hidden = tree.episodes.length - episodes.length;
  // The click comes before the card opens or closes.
  const summary = el("summary", { click: () => rememberPlace(node.open ? node.closest("section") : node) },
    el("b", {}, tree.task.question.slice(0, 300)), " ",
    el("span", { class: "faint" }, dotted(goldOf(tree) && `gold: ${goldOf(tree).slice(0, 120)}`,
      `outcomes: ${tree.episodes.map(outcomeOf).join(", ")}`, hidden && `${hidden} hidden by the filter`)));
  const node = el("details", { class: "tree", "data-tree": number, toggle: () => node.open && open() }, summary);
  function open() {
    node.open = true;
    if (node.lastChild === summary) node.append(drawTree(tree, episodes, groups));
  }
  return { tree, node, open };
}

// Returns the cards of one step's trees that have an episode with this outcome.
function treeCards(trees, outcome) {
  const groups = groupsOf(trees, outcome, toggleMark);
  const cards = trees.flatMap((tree, index) => {
    const episodes = episodesOf([tree], outcome);
    return episodes.length ? [treeCard(tree, index + 1, episodes, groups)] : [];
  });
  if (!cards.length) return aside("No saved episode of this step has that outcome.");

  let markedGroup = null;
  function toggleMark(group) {
    markedGroup = markedGroup === group ? null : group;
    for (const { tree, node, open } of cards) {
      if (markedGroup != null && tree.calls.some((call) => call.group === markedGroup)) open();
      for (const button of node.querySelectorAll("button.group")) {
        button.setAttribute("aria-pressed", Number(button.value) === groups.get(markedGroup)?.number);
      }
    }
  }

  const named = cards.find(({ node }) => node.dataset.tree === address().get("tree"));
  (named ?? cards[0]).open();
  return cards.map((card) => card.node);
}

// Returns the section of training trees. `trees` and `totals` are by step, and `totals` holds the
// step's metrics, which count all of its episodes and failures, saved or not.
function creditSection(trees, totals) {
  const steps = Object.keys(trees).map((step) => {
    const failed = episodesOf(trees[step], "failed").length;
    return [step, failed ? `${step} (${failed} failed)` : step];
  });
  function howManyWereSaved(step) {
    const { episodes, failed } = totals[step] ?? {};
    return episodes != null && aside(
      `${episodesOf(trees[step], "all").length} of this step's ${counted(episodes, "episode")} were saved`,
      failed > 0 && `, with ${episodesOf(trees[step], "failed").length} of the ${failed} that failed`, ".");
  }
  return steps.length > 0 && section("credit", "Who got the credit",
    aside("Tokens are shaded by advantage: green is made more likely, and red less. Under a teacher, that is its ",
      "opinion of each token. A group's calls are compared with each other: press its button to mark them."),
    picked([
      { id: "step", label: "Step", options: steps, usual: steps[Math.floor(steps.length / 2)][0] },
      { id: "outcome", label: "Outcome", options: Object.entries(OUTCOMES).map(([key, [text]]) => [key, text]) },
    ], (step, outcome) => [howManyWereSaved(step), treeCards(trees[step], outcome)]));
}

// Returns how a question's episode changed, in words. Outcomes compare only if scored `alike`.
function changeOf(before, after, alike) {
  if (alike && before.status !== "excluded" && after.status !== "excluded" && before.outcome !== after.outcome) {
    return after.outcome > before.outcome ? "changed: better" : "changed: worse";
  }
  return before.result === after.result && before.status === after.status ? "same answer" : "changed: another answer";
}

// Returns the section that sets a question's tree of the first evaluation beside that of the latest.
function beforeAndAfterSection({ trees, questions, alike }) {
  const [firstStep, lastStep] = Object.keys(trees);
  const pairs = (trees[lastStep] ?? []).flatMap((after) => {
    const before = trees[firstStep].find((tree) => JSON.stringify(tree.task) === JSON.stringify(after.task));
    return before ? [{ before, after, change: changeOf(before.episodes[0], after.episodes[0], alike) }] : [];
  });
  const side = (step, tree) => el("div", { class: "card" }, el("h3", {}, `Step ${step}`), drawTree(tree, tree.episodes));
  const options = pairs.map(({ after, change }, index) => [String(index + 1), `[${change}] ${after.task.question.slice(0, 120)}`]);
  const firstChanged = Math.max(0, pairs.findIndex(({ change }) => change.startsWith("changed")));
  return pairs.length > 0 && section("before-after", "Before and after",
    aside(`These are ${pairs.length} of ${counted(questions, "evaluation question")}: the first of each set, sampled once.`,
      !alike && " The two steps were scored in different ways, so their outcomes do not compare."),
    picked([{ id: "question", label: "Question", options, usual: String(firstChanged + 1) }], (number) => {
      const { before, after, change } = pairs[number - 1];
      return [
        el("div", { class: "card question" }, el("pre", {}, after.task.question),
          el("div", { class: "faint" }, dotted(goldOf(after) && `gold: ${goldOf(after)}`, change))),
        grid("wide", side(firstStep, before), side(lastStep, after)),
      ];
    }));
}
