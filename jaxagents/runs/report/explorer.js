// A rollout tree: calls that episodes share stand once, and branches stand side by side.
const asText = (value) =>
  typeof value === "string" ? value
    : Array.isArray(value) ? value.map(asText).join("\n")
    : value && "text" in Object(value) ? [value.title, value.text].filter(Boolean).join(": ")
    : JSON.stringify(value);

function byPlace(a, b) {
  const at = a.place.findIndex((part, n) => part !== b.place[n]);
  return at < 0 ? 0 : a.place[at] - (b.place[at] ?? -1);
}

function eventsOf(tree, episode) {
  const calls = episode.calls.map((index, n) =>
    ({ key: `call ${index}`, place: tree.calls[index].place, call: tree.calls[index], local: episode.local[n] }));
  const tools = episode.tools.map((index) =>
    ({ key: `tool ${index}`, place: tree.tools[index].place, tool: tree.tools[index] }));
  return [...calls, ...tools].sort(byPlace);
}

// Word-level tokens carry no spaces of their own, which shows when they are joined.
function shadedReply(call, scale) {
  if (call.advantage == null || !call.tokens?.length) return call.reply;
  const gap = call.tokens.length > 1 && !call.tokens.join("").includes(call.reply.split(", ")[0]) ? " " : "";
  return call.tokens.map((token, n) => {
    const value = Array.isArray(call.advantage) ? call.advantage[n] : call.advantage;
    const ink = value > 0 ? "42,157,90" : "220,70,60", strength = Math.min(Math.abs(value) / scale, 1);
    const title = `advantage ${signed(value)}, log-prob ${short(call.log_probs[n])}`;
    return [el("span", { title, style: `background:rgba(${ink},${0.4 * strength})` }, token), gap];
  });
}

// A prompt keeps the start of another call's. `keep` counts code points, which strings here do not.
function promptOf(tree, call) {
  const pieces = [];
  for (let link = call, wanted = Infinity; link; link = tree.calls[link.prompt.base]) {
    const { keep, add } = link.prompt;
    if (wanted > keep) pieces.unshift([...add].slice(0, wanted - keep).join(""));
    wanted = Math.min(wanted, keep);
  }
  return pieces.join("");
}

function promptNode(tree, call) {
  const text = el("pre", {}), node = el("details", {}, el("summary", { class: "faint" }, "prompt"), text);
  node.addEventListener("toggle", () => (text.textContent = promptOf(tree, call)), { once: true });
  return node;
}

function callNode(tree, { call, local }, scales) {
  const values = [call.advantage ?? []].flat(), perToken = Array.isArray(call.advantage);
  const advantage = values.length ? values.reduce((a, b) => a + b) / values.length : null;
  const notes = [
    call.reward != null && `reward ${short(call.reward)}`,
    ...Object.entries(local ?? {}).filter(([, v]) => v).map(([name, v]) => `${name} ${signed(v)}`),
    call.group != null && `group ${call.group}`,
    call.cut && "cut off",
    call.weights !== "policy" && call.weights,
  ];
  return el("div", { class: "node call", style: `border-left-color:${colourOf(call.role)}` },
    el("header", {}, el("b", {}, call.role), advantage != null &&
      el("b", { class: advantage > 0 ? "up" : advantage < 0 ? "down" : "faint" },
        `${perToken ? "mean " : ""}${signed(advantage)}`)),
    el("pre", { class: "reply" }, shadedReply(call, scales.get(call.role) || 1)),
    el("div", { class: "faint" }, notes.filter(Boolean).join(" \u00b7 ")),
    promptNode(tree, call));
}

function toolNode({ tool }) {
  const [args, named] = tool.arguments;
  const given = [...args, ...Object.values(named)].map((value) => JSON.stringify(value)).join(", ");
  return el("details", { class: "node tool" },
    el("summary", { class: tool.error ? "down" : "" }, `${tool.name}(${given.slice(0, 80)})`),
    given.length > 80 && el("pre", { class: "faint" }, given), el("pre", {}, tool.error || asText(tool.result)));
}

function endNode(episode) {
  const parts = Object.entries(episode.parts).map(([name, value]) => `${name} ${short(value)}`);
  return el("div", { class: "node end" },
    el("header", {}, el("b", {}, episode.status === "done" ? "outcome" : episode.status),
      el("b", {}, episode.status === "excluded" ? "" : short(episode.outcome))),
    el("pre", {}, episode.error || episode.result), el("div", { class: "faint" }, parts.join(" \u00b7 ")));
}

function drawTree(tree) {
  const scales = new Map();
  for (const call of tree.calls) {
    const sizes = [call.advantage ?? 0].flat().map(Math.abs);
    scales.set(call.role, sizes.reduce((a, b) => Math.max(a, b), scales.get(call.role) ?? 0));
  }
  function path(walks, depth) {
    const nodes = [];
    for (; ; depth++) {
      const ways = new Map();
      walks.forEach((walk, n) => {
        const key = walk.events[depth]?.key ?? n;
        ways.set(key, [...(ways.get(key) ?? []), walk]);
      });
      const event = walks[0].events[depth];
      if (ways.size > 1) {
        nodes.push(el("div", { class: "branches" }, [...ways.values()].map((some) => path(some, depth))));
      } else {
        nodes.push(!event ? endNode(walks[0].episode) : event.call ? callNode(tree, event, scales) : toolNode(event));
      }
      if (ways.size > 1 || !event) return el("div", { class: "path" }, nodes);
    }
  }
  return path(tree.episodes.map((episode) => ({ episode, events: eventsOf(tree, episode) })), 0);
}

function treeCard(tree, open) {
  const outcomes = tree.episodes.map((e) => (e.status === "excluded" ? "lost" : short(e.outcome)));
  const card = el("details", { class: "tree" }, el("summary", {}, el("b", {}, tree.task.question.slice(0, 300)),
    el("span", { class: "faint" }, `  gold: ${tree.task.answers.join(" | ").slice(0, 120)} \u00b7 outcomes: ${outcomes.join(", ")}`)));
  const draw = () => card.children.length < 2 && card.append(drawTree(tree));
  card.addEventListener("toggle", draw);
  if (open) (card.open = true), draw();
  return card;
}

function picker(id, label, options, selected, show) {
  const select = el("select", { id }, options.map((text) => el("option", {}, text))), body = el("div", {});
  select.selectedIndex = selected;
  select.addEventListener("change", () => body.replaceChildren(...show(select.selectedIndex)));
  body.append(...show(selected));
  return [el("label", {}, label, select), body];
}

function explorer(trees) {
  const steps = Object.keys(trees);
  return steps.length > 0 && [
    el("h2", {}, "Who got the credit"),
    el("p", { class: "faint" }, "Tokens are shaded by advantage. For a role that learns from a teacher, that is the teacher's opinion of each token."),
    picker("step", "Step", steps, steps.length >> 1, (n) => trees[steps[n]].map((tree, k) => treeCard(tree, k === 0))),
  ];
}

function beforeAndAfter(trees) {
  const [first, last] = Object.keys(trees);
  const same = (tree) => trees[first].find((other) => JSON.stringify(other.task) === JSON.stringify(tree.task));
  const pairs = last ? trees[last].filter(same) : [];
  const side = (step, tree) => el("div", { class: "card" }, el("h3", {}, `Step ${step}`), drawTree(tree));
  return pairs.length > 0 && [
    el("h2", {}, "One held-out question, before and after"),
    picker("question", "Question", pairs.map((tree) => tree.task.question.slice(0, 120)), 0, (n) =>
      [el("div", { class: "grid wide" }, side(first, same(pairs[n])), side(last, pairs[n]))]),
  ];
}
