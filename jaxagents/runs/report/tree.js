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
  const gap = call.tokens.length > 1 && !call.tokens.join("").includes(call.reply.split(", ")[0]) ? " " : "";
  return call.tokens.map((token, n) => {
    const value = Array.isArray(call.advantage) ? call.advantage[n] : call.advantage;
    const ink = value > 0 ? "42,157,90" : "220,70,60", strength = Math.min(Math.abs(value) / scale, 1);
    const title = `advantage ${signed(value)}, log-prob ${call.log_probs[n]}`;  // It was rounded when it was saved.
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

function groupButton({ number, saved, visible, mark }) {
  const size = visible < saved ? `${visible} of ${saved} saved calls shown` : counted(saved, "saved call");
  return el("button", { class: "group", value: number, "aria-pressed": false, click: mark }, `group ${number}: ${size}`);
}

function callNode(tree, { call, local }, scales, groups) {
  const values = [call.advantage ?? []].flat(), perToken = Array.isArray(call.advantage);
  const advantage = values.length ? values.reduce((a, b) => a + b) / values.length : null;
  const shaded = call.advantage != null && call.tokens?.length > 0;  // The tokens hold the thinking too.
  const notes = dotted(
    call.reward != null && `reward ${short(call.reward)}`,
    Object.entries(local ?? {}).filter(([, v]) => v).map(([name, v]) => `${name} reward ${signed(v)}`),
    call.cut && "cut off",
    call.weights !== "policy" && `weights: ${call.weights}`);
  return el("div", { class: "node call", style: `border-left-color:${colourOf(call.role)}` },
    el("header", {}, el("b", {}, call.role), advantage != null &&
      el("span", { class: "faint" }, perToken ? "mean advantage " : "advantage ",
        el("b", { class: advantage > 0 ? "up" : advantage < 0 ? "down" : "" }, signed(advantage)))),
    !shaded && call.thinking && el("pre", { class: "thinking" }, el("b", {}, "thinking: "), call.thinking),
    el("pre", { class: "reply" }, shaded ? shadedReply(call, scales.get(call.role) || 1) : call.reply),
    el("div", { class: "faint" }, notes, " ", groups.has(call.group) && groupButton(groups.get(call.group))),
    promptNode(tree, call));
}

function toolNode({ tool }) {
  const [args, named] = tool.arguments;
  const given = [...args, ...Object.values(named)].map((value) => JSON.stringify(value)).join(", ");
  return el("details", { class: "node tool" },
    el("summary", { class: tool.error ? "down" : "" }, `${tool.name}(${given.slice(0, 80)})`),
    given.length > 80 && el("pre", { class: "faint" }, given), el("pre", {}, tool.error || asText(tool.result)));
}

const outcomeOf = ({ status, outcome }) =>
  status === "done" ? short(outcome) : status === "failed" ? `failed (${short(outcome)})` : status;

function endNode(episode) {
  const parts = Object.entries(episode.parts).map(([name, value]) => `${name} ${short(value)}`);
  return el("div", { class: `node end ${episode.status}` },
    el("header", {}, el("b", {}, "outcome"), el("b", {}, outcomeOf(episode))),
    el("pre", {}, episode.error || episode.result), el("div", { class: "faint" }, dotted(parts)));
}

function drawTree(tree, episodes, groups = new Map()) {
  const scales = new Map();
  for (const call of tree.calls) {
    const sizes = [call.advantage ?? 0].flat().map(Math.abs);
    scales.set(call.role, sizes.reduce((a, b) => Math.max(a, b), scales.get(call.role) ?? 0));
  }
  function path(walks, depth, name) {
    const nodes = [];
    for (; ; depth++) {
      const ways = new Map();
      walks.forEach((walk, n) => {
        const key = walk.events[depth]?.key ?? n;
        ways.set(key, [...(ways.get(key) ?? []), walk]);
      });
      const event = walks[0].events[depth];
      if (ways.size > 1) {
        // Branches that do not fit go on to the next row, so each says which one it is.
        nodes.push(el("div", { class: "branches" }, [...ways.values()].map((some, n) =>
          el("div", { class: "branch", style: `--episodes:${some.length}` },
            el("div", { class: "faint" }, `branch ${name}${n + 1} of ${ways.size}`),
            path(some, depth, `${name}${n + 1}, then `)))));
      } else {
        nodes.push(!event ? endNode(walks[0].episode) : event.call ? callNode(tree, event, scales, groups) : toolNode(event));
      }
      if (ways.size > 1 || !event) return el("div", { class: "path" }, nodes);
    }
  }
  return path(episodes.map((episode) => ({ episode, events: eventsOf(tree, episode) })), 0, "");
}
