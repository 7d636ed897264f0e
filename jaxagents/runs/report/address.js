// Keeps what the reader has picked, and the place that they are reading, in the page's address.
// So Back, a reload and a copied link all show the same view.

const address = () => new URLSearchParams(location.hash.slice(1));
// How far down the window the reader is taken to be looking.
const READING_LINE = 0.25;
// The section or the open tree that the address names.
let currentPlace = null;

// Writes values into the address. An empty value removes its key.
function remember(values) {
  const parameters = address();
  for (const [key, value] of Object.entries(values)) {
    if (value) parameters.set(key, value);
    else parameters.delete(key);
  }
  history.replaceState(null, "", `${location.href.split("#")[0]}#${parameters}`);
}

// Makes the address name a section or a tree, or with null the top of the page. It also names the
// section's picks, as their defaults move while a run goes on.
function rememberPlace(place) {
  currentPlace = place;
  const enclosing = place?.closest("section");
  const picks = [...(enclosing?.querySelectorAll("select") ?? [])].map(({ id, value }) => [id, value]);
  remember({ section: enclosing?.dataset.section, ...Object.fromEntries(picks), tree: place?.dataset.tree });
}

// Scrolls to a section or a tree, and puts the focus there, so that Tab goes on from it.
function goTo(place) {
  currentPlace = place;
  place.scrollIntoView();
  place.querySelector("h2, summary").focus({ preventScroll: true });
}

// Updates the address as the reader scrolls. A place stays current while its heading is in view.
function followScrolling() {
  const top = currentPlace?.getBoundingClientRect().top;
  if (scrollY > 0 && currentPlace?.isConnected && top > -1 && top < innerHeight) return;
  const line = READING_LINE * innerHeight;
  const place = [...document.querySelectorAll("section, .tree[open]")].findLast((node) => {
    const box = node.getBoundingClientRect();
    return scrollY > 0 && box.top <= line && (line < box.bottom || node.matches("section"));
  });
  if ((place ?? null) !== currentPlace) rememberPlace(place ?? null);
}

const lacking = (key) => `The address asks for ${key} ${address().get(key)}, which this page does not have.`;

// Goes to the place that the address names. `notice` is where to say that there is no such place.
function followAddress(notice) {
  const named = (key) =>
    [...document.querySelectorAll(`[data-${key}]`)].find((node) => node.dataset[key] === address().get(key));
  const missing = ["section", "tree"].filter((key) => address().has(key) && !named(key));
  refill(notice, missing.map((key) => warning(lacking(key))));
  if (missing.length) return scrollTo(0, 0);
  const tree = named("tree");
  if (tree) tree.open = true;
  // A pick that the page lacks is announced at the top of its section, so that comes first.
  const place = document.querySelector("section:has(.lacking .warning)") ?? tree ?? named("section");
  if (place) goTo(place);
}

// Returns a row of drop-down lists, and below it what `draw` makes of their values.
// A picker is {id, label, options: [[value, text]], usual}. `usual` is its default value.
function picked(pickers, draw) {
  const notice = el("div", { class: "lacking" });
  const body = el("div", {});
  let drawnValues;
  // Without `autocomplete`, a browser puts back an earlier choice and tells no script.
  const selects = pickers.map(({ id, options }) => el("select", { id, autocomplete: "off", change: pick },
    options.map(([value, text]) => el("option", { value }, text))));

  function pick() {
    rememberPlace(body.closest("section"));
    show();
  }

  function show() {
    const warnings = [];
    const values = pickers.map(({ id, options, usual = options[0][0] }) => {
      const wanted = address().get(id) ?? usual;
      if (options.some(([value]) => value === wanted)) return wanted;
      warnings.push(warning(`${lacking(id)} It shows ${id} ${usual || "all"}.`));
      return usual;
    });
    refill(notice, warnings);
    selects.forEach((select, index) => (select.value = values[index]));
    if (drawnValues !== JSON.stringify(values)) refill(body, draw(...values));
    drawnValues = JSON.stringify(values);
  }

  addEventListener("hashchange", show);
  addEventListener("pageshow", show);
  show();
  const labels = pickers.map(({ label }, index) => el("label", {}, label, selects[index]));
  return [el("div", { class: "pickers" }, labels), notice, body];
}
