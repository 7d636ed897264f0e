"use strict";
// Every piece of text goes into the page as a text node, never as markup.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(9).filter((child) => child != null && child !== false));
  return node;
}
const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const PALETTE = ["#3b6fd4", "#e07b28", "#2a9d78", "#b04bc2", "#d1495b", "#8a7a2c", "#4aa8c9", "#667"];
const colours = new Map();
function colourOf(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size % PALETTE.length]);
  return colours.get(name);
}

const short = (x) =>
  x == null ? "" : Math.abs(x) >= 1e4
    ? x.toLocaleString("en", { notation: "compact" })
    : String(Number(x.toPrecision(3)));
const signed = (x) => (x > 0 ? "+" : "") + short(x);

function ticks(low, high) {
  const rough = (high - low) / 4, unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough * 0.999);
  const found = [];
  for (let n = Math.ceil(low / gap); n * gap <= high; n++) found.push(n * gap);
  return found;
}

// `series` is a list of [name, points], and a point is [step, value, half an interval].
function chart(title, series, colour = (name, index) => PALETTE[index % PALETTE.length]) {
  series = series.map(([name, points]) => [name, (points ?? []).filter((p) => p[1] != null)]);
  series = series.filter(([, points]) => points.length);
  if (!series.length) return null;
  const all = series.flatMap(([, points]) => points);
  const last = Math.max(1, ...all.map((p) => p[0]));
  const low = Math.min(0, ...all.map((p) => p[1] - (p[2] ?? 0)));
  const top = Math.max(...all.map((p) => p[1] + (p[2] ?? 0))), high = top > low ? top : low + 1;
  const x = (step) => 38 + (step / last) * 270, y = (v) => 128 - ((v - low) / (high - low)) * 120;
  const path = (points, side) => points.map((p) => `${x(p[0])},${y(p[1] + side * (p[2] ?? 0))}`);
  const picture = svg("svg", { viewBox: "0 0 320 146", role: "img", "aria-label": title },
    ticks(low, high).map((v) => [
      svg("line", { x1: 38, x2: 308, y1: y(v), y2: y(v), stroke: "#e9ecf3" }),
      svg("text", { x: 33, y: y(v) + 3, "text-anchor": "end" }, short(v)),
    ]),
    ticks(0, last).filter(Number.isInteger).map((step) =>
      svg("text", { x: x(step), y: 142, "text-anchor": "middle" }, short(step))),
    series.map(([name, points], index) => {
      const ink = colour(name, index), band = [...path(points, 1), ...path(points, -1).reverse()];
      return [
        svg("polygon", { points: band.join(" "), fill: ink, opacity: 0.15 }),
        svg("polyline", { points: path(points, 0).join(" "), fill: "none", stroke: ink, "stroke-width": 1.4 },
          svg("title", {}, name)),
        points.length < 16 && points.map((p) =>
          svg("circle", { cx: x(p[0]), cy: y(p[1]), r: 2.5, fill: ink },
            svg("title", {}, `${name}, step ${p[0]}: ${short(p[1])}`))),
      ];
    }));
  const legend = series.map(([name, points], index) => el("span", {},
    el("i", { style: `background:${colour(name, index)}` }), `${name} ${short(points.at(-1)[1])}`));
  return el("div", { class: "card" }, el("h3", {}, title), picture,
    el("div", { class: "legend" }, legend.map((entry) => [entry, " "])));
}

function table([headings, ...rows]) {
  return el("div", { class: "card" }, el("table", {},
    el("tr", {}, headings.map((text) => el("th", {}, text))),
    rows.map((row) => el("tr", {}, row.map((text) => el("td", {}, String(text)))))));
}
