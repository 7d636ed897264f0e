// Draws a rollout tree. Calls that episodes share stand once, and branches stand side by side.

// Returns a tool's result as text. A passage becomes its title and its text.
function asText(value) {
  if (typeof value === "string") return value;
  if (Array.isArray(value)) return value.map(asText).join("\n");
  if (value && "text" in Object(value)) return [value.title, value.text].filter(Boolean).join(": ");
  return JSON.stringify(value);
}

// Orders an episode's events by their `place`, a list of numbers that is compared from the left.
function byPlace(a, b) {
  const at = a.place.findIndex((part, n) => part !== b.place[n]);
  return at < 0 ? 0 : a.place[at] - (b.place[at] ?? -1);
}

// Returns the agents that an event lies within, outermost first, each as its scope and its role.
// An agent is a scope that has calls. A scope is a place without its last number.
function agentsOf(place, roleOfScope) {
  const scopes = place.map((_, length) => place.slice(0, length).join("."));
  return scopes.filter((scope) => roleOfScope.has(scope)).map((scope) => ({ scope, role: roleOfScope.get(scope) }));
}

// Returns an episode's model calls and tool uses in order. Episodes that share one give it one `key`.
function eventsOf(tree, episode) {
  const calls = episode.calls.map((index, n) =>
    ({ key: `call ${index}`, place: tree.calls[index].place, call: tree.calls[index], local: episode.local[n] }));
  const tools = episode.tools.map((index) =>
    ({ key: `tool ${index}`, place: tree.tools[index].place, tool: tree.tools[index] }));
  const roleOfScope = new Map(calls.toReversed().map(({ place, call }) => [place.slice(0, -1).join("."), call.role]));
  const within = (event) => ({ ...event, subagents: agentsOf(event.place, roleOfScope).slice(1) });
  return [...calls, ...tools].map(within).sort(byPlace);
}

// Adds a card to a path, inside the boxes of its sub-agents. It reuses the boxes that are still open.
function nest(path, card, subagents) {
  let parent = path;
  for (const { scope, role } of subagents) {
    if (parent.lastElementChild?.dataset.scope !== scope) {
      const box = el("div", { class: "subagent", style: `border-color:${colourOf(role)}` }, el("div", { class: "faint" }, `sub-agent: ${role}`));
      box.dataset.scope = scope;
      parent.append(box);
    }
    parent = parent.lastElementChild;
  }
  parent.append(card);
}

// Returns a reply's tokens, each shaded by its advantage. An advantage of `scale` gets the full shade.
function shadedReply(call, scale) {
  // Word-level tokens carry no spaces of their own, which shows when they are joined.
  const gap = call.tokens.length > 1 && !call.tokens.join("").includes(call.reply.split(", ")[0]) ? " " : "";
  return call.tokens.map((token, n) => {
    const value = Array.isArray(call.advantage) ? call.advantage[n] : call.advantage;
    const ink = value > 0 ? "42,157,90" : "220,70,60";
    const strength = Math.min(Math.abs(value) / scale, 1);
    const title = `advantage ${signed(value)}, log-prob ${call.log_probs[n]}`;  // It was rounded when it was saved.
    return [el("span", { title, style: `background:rgba(${ink},${0.4 * strength})` }, token), gap];
  });
}

// Returns a call's whole prompt. It is stored as the first `keep` characters of the prompt of the
// call `base`, and then `add`. `keep` counts code points, which JavaScript's strings do not.
function promptOf(tree, call) {
  const pieces = [];
  for (let link = call, wanted = Infinity; link; link = tree.calls[link.prompt.base]) {
    const { keep, add } = link.prompt;
    if (wanted > keep) pieces.unshift([...add].slice(0, wanted - keep).join(""));
    wanted = Math.min(wanted, keep);
  }
  return pieces.join("");
}

// Returns a fold that builds the prompt when it is first opened.
function promptNode(tree, call) {
  const text = el("pre", {});
  const node = el("details", {}, el("summary", { class: "faint" }, "prompt"), text);
  node.addEventListener("toggle", () => (text.textContent = promptOf(tree, call)), { once: true });
  return node;
}

// Returns the button that marks all calls of a group.
function groupButton({ number, saved, visible, mark }) {
  const size = visible < saved ? `${visible} of ${saved} saved calls shown` : counted(saved, "saved call");
  return el("button", { class: "group", value: number, "aria-pressed": false, click: mark }, `group ${number}: ${size}`);
}

const CLASS_OF_SIGN = { 1: "up", 0: "", "-1": "down" };

// Returns the card of a model call. `local` holds its local rewards in this episode.
function callNode(tree, { call, local }, scales, groups) {
  const values = [call.advantage ?? []].flat();
  const perToken = Array.isArray(call.advantage);
  const advantage = values.length ? values.reduce((a, b) => a + b) / values.length : null;
  const shaded = call.advantage != null && call.tokens?.length > 0;  // The tokens hold the thinking too.
  const notes = dotted(
    call.reward != null && `reward ${short(call.reward)}`,
    Object.entries(local ?? {}).filter(([, reward]) => reward).map(([name, reward]) => `${name} reward ${signed(reward)}`),
    call.cut && "cut off",
    call.weights !== "policy" && `weights: ${call.weights}`);
  return el("div", { class: "node call", style: `border-left-color:${colourOf(call.role)}` },
    el("header", {}, el("b", {}, call.role), advantage != null &&
      el("span", { class: "faint" }, perToken ? "mean advantage " : "advantage ",
        el("b", { class: CLASS_OF_SIGN[Math.sign(advantage)] }, signed(advantage)))),
    !shaded && call.thinking && el("pre", { class: "thinking" }, el("b", {}, "thinking: "), call.thinking),
    el("pre", { class: "reply" }, shaded ? shadedReply(call, scales.get(call.role) || 1) : call.reply),
    el("div", { class: "faint" }, notes, " ", groups.has(call.group) && groupButton(groups.get(call.group))),
    promptNode(tree, call));
}

// Returns the card of a tool use, which opens to show its result.
function toolNode({ tool }) {
  const [args, named] = tool.arguments;
  const argumentText = [...args, ...Object.values(named)].map((value) => JSON.stringify(value)).join(", ");
  return el("details", { class: "node tool" },
    el("summary", { class: tool.error ? "down" : "" }, `${tool.name}(${argumentText.slice(0, 80)})`),
    argumentText.length > 80 && el("pre", { class: "faint" }, argumentText), el("pre", {}, tool.error || asText(tool.result)));
}

// Returns an episode's outcome as text, with its status unless it finished.
function outcomeOf({ status, outcome }) {
  if (status === "done") return short(outcome);
  return status === "failed" ? `failed (${short(outcome)})` : status;
}

// Returns the card that ends an episode, with its result and its reward.
function endNode(episode) {
  const parts = Object.entries(episode.parts).map(([name, value]) => `${name} ${short(value)}`);
  return el("div", { class: `node end ${episode.status}` },
    el("header", {}, el("b", {}, "outcome"), el("b", {}, outcomeOf(episode))),
    el("pre", {}, episode.error || episode.result), el("div", { class: "faint" }, dotted(parts)));
}

// Returns the picture of these episodes of a tree. `groups` is as `groupsOf` gives it.
function drawTree(tree, episodes, groups = new Map()) {
  // Each role's tokens are shaded against its largest advantage in the tree.
  const scales = new Map();
  for (const call of tree.calls) {
    const sizes = [call.advantage ?? 0].flat().map(Math.abs);
    scales.set(call.role, sizes.reduce((a, b) => Math.max(a, b), scales.get(call.role) ?? 0));
  }

  // Draws the events that `walks` share from `depth` on, and then their branches or their end.
  // A walk is an episode with its events. `name` says which branches led here.
  function path(walks, depth, name) {
    const node = el("div", { class: "path" });
    for (; ; depth++) {
      const walksByEvent = new Map();
      walks.forEach((walk, index) => {
        const key = walk.events[depth]?.key ?? index;  // No two episodes share an end.
        walksByEvent.set(key, [...(walksByEvent.get(key) ?? []), walk]);
      });
      const event = walks[0].events[depth];
      if (walksByEvent.size > 1 || !event) {
        node.append(walksByEvent.size > 1 ? fork([...walksByEvent.values()], depth, name) : endNode(walks[0].episode));
        return node;
      }
      nest(node, event.call ? callNode(tree, event, scales, groups) : toolNode(event), event.subagents);
    }
  }

  // Branches that do not fit go on to the next row, so each says which one it is.
  function fork(branches, depth, name) {
    return el("div", { class: "branches" }, branches.map((walks, index) =>
      el("div", { class: "branch", style: `--episodes:${walks.length}` },
        el("div", { class: "faint" }, `branch ${name}${index + 1} of ${branches.length}`),
        path(walks, depth, `${name}${index + 1}, then `))));
  }

  return path(episodes.map((episode) => ({ episode, events: eventsOf(tree, episode) })), 0, "");
}
