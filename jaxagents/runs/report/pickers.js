// What the reader has picked lives in the address alone, so Back, a reload and a link all show it.
const address = () => new URLSearchParams(location.hash.slice(1));

// A picker is {id, label, options: [[value, text]], usual}. `draw` gets each one's value.
function picked(pickers, draw) {
  const body = el("div", {});
  let drawn;
  const selects = pickers.map(({ id, options }) =>
    // Without `autocomplete`, a browser puts back an earlier choice and tells no script.
    el("select", { id, autocomplete: "off", change: (event) => remember(id, event.target.value) },
      options.map(([value, text]) => el("option", { value }, text))));

  function remember(id, value) {
    const now = address();
    now.set(id, value);
    history.replaceState(null, "", `${location.href.split("#")[0]}#${now}`);
    show();
  }

  function show() {
    const values = pickers.map(({ id, options, usual = options[0][0] }) =>
      options.find(([value]) => value === address().get(id))?.[0] ?? usual);
    selects.forEach((select, n) => (select.value = values[n]));
    if (drawn !== JSON.stringify(values)) refill(body, draw(...values));
    drawn = JSON.stringify(values);
  }

  addEventListener("hashchange", show);
  addEventListener("pageshow", show);
  show();
  return [el("div", { class: "pickers" }, pickers.map(({ label }, n) => el("label", {}, label, selects[n]))), body];
}
