"use strict";
// Every piece of text goes into the page as a text node, never as markup.
const shown = (children) => children.flat(9).filter((child) => child != null && child !== false);
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...shown(children));
  return node;
}
const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const refill = (node, ...children) => node.replaceChildren(...shown(children));

const PALETTE = ["#3b6fd4", "#e07b28", "#2a9d78", "#b04bc2", "#d1495b", "#8a7a2c", "#4aa8c9", "#667"];
const colours = new Map();
function colourOf(name) {
  if (!colours.has(name)) colours.set(name, PALETTE[colours.size % PALETTE.length]);
  return colours.get(name);
}

const short = (x) =>
  x == null ? "" : Math.abs(x) >= 1e4 ? x.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 })
    : x && Math.abs(x) < 1e-3 ? Number(x.toPrecision(2)).toExponential()
    : String(Number(x.toPrecision(3)));
const signed = (x) => (x > 0 ? "+" : "") + short(x);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const dotted = (...parts) => parts.flat().filter(Boolean).join(" \u00b7 ");

const heading = (text) => el("h2", {}, text);
const aside = (...text) => el("p", { class: "faint" }, text);
const grid = (kind, ...cards) => el("div", { class: `grid ${kind}` }, cards);

// In a narrow window each row becomes a list, and each cell shows its heading.
function table(id, [headings, ...rows]) {
  return el("div", { class: "card" }, el("table", { id },
    el("thead", {}, el("tr", {}, headings.map((text) => el("th", {}, text)))),
    el("tbody", {}, rows.map((row) =>
      el("tr", {}, row.map((text, n) => el("td", { "data-heading": headings[n] }, String(text))))))));
}
