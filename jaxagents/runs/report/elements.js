"use strict";
// Builds the page's elements, and writes numbers as text.
// Every piece of text goes into the page as a text node, never as markup.

// Returns nested children as one list. Null and false stand for "nothing here", and are dropped.
const shown = (children) => children.flat(9).filter((child) => child != null && child !== false);

// Gives a node its attributes and children, and returns it. A function is an event's listener.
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

// Returns the colour of a chart's nth line. Past the palette, hues turn by the golden angle, so
// that none repeats. They are dark and light in turn, which sets them apart from the palette's.
function nthColour(index) {
  return PALETTE[index] ?? `hsl(${(index * 137.5) % 360} 75% ${index % 2 ? 68 : 26}%)`;
}

// Returns the colour that a role or an arm has all over the page.
const colours = new Map();
function colourOf(name) {
  if (!colours.has(name)) colours.set(name, nthColour(colours.size));
  return colours.get(name);
}

// Returns a number as text, rounded to three digits. Its whole part is never rounded away.
function short(number) {
  if (number == null) return "";
  if (number === 0) return "0";
  if (Math.abs(number) >= 100) return number.toLocaleString("en", { maximumFractionDigits: 0 });
  const rounded = Number(number.toPrecision(3));
  return Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

function duration(seconds) {
  if (seconds < 120) return `${short(seconds)} s`;
  if (seconds < 7200) return `${short(seconds / 60)} min`;
  return `${short(seconds / 3600)} h`;
}

const signed = (number) => (number > 0 ? "+" : "") + short(number);
const counted = (count, noun) => `${short(count)} ${noun}${count === 1 ? "" : "s"}`;
// Joins the parts that are not empty with dots.
const dotted = (...parts) => parts.flat().filter(Boolean).join(" \u00b7 ");

const aside = (...text) => el("p", { class: "faint" }, text);
const warning = (text) => el("div", { class: "warning" }, text);
const grid = (kind, ...cards) => el("div", { class: `grid ${kind}` }, cards);

// Returns a part of the page. `name` stands for it in the address. Its heading can take the focus.
const section = (name, title, ...children) =>
  el("section", { "data-section": name }, el("h2", { tabindex: -1 }, title), children);

const LONGEST_WHOLE_WORD = 40;

// Returns text in which no key, and no number with its interval, can break across lines. A path may.
function wholeWords(text) {
  const pieces = String(text).split(/(\S+ \u00b1 \S+|\S+)/).filter(Boolean);
  return pieces.map((piece) => {
    if (!piece.trim()) return piece;
    return el("span", { class: piece.length > LONGEST_WHOLE_WORD ? "long" : "whole" }, piece);
  });
}

// Returns a card with a table, whose first row holds the headings. A cell is text or an element.
function table(id, [headings, ...rows]) {
  const cell = (content, column) => el("td", { "data-heading": headings[column] },
    content !== "" && el("span", {}, content instanceof Node ? content : wholeWords(content)));
  return el("div", { class: "card" }, el("table", { id },
    el("thead", {}, el("tr", {}, headings.map((text) => el("th", {}, wholeWords(text))))),
    el("tbody", {}, rows.map((row) => el("tr", {}, row.map(cell))))));
}

// Turns each table that is too wide for its card into a list, in which a cell shows its heading.
function fitTables() {
  for (const node of document.querySelectorAll("table")) {
    node.classList.remove("stacked");
    const overflows = node.getBoundingClientRect().right > node.parentNode.getBoundingClientRect().right;
    node.classList.toggle("stacked", overflows);
  }
}
