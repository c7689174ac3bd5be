// Sphinx's search takes this hook. The guides import adapterbook as `ab`, and its index does not.
var splitQuery = (query) =>
  query
    .replace(/\bab\./g, "adapterbook.")
    .split(/[^\p{Letter}\p{Number}_]+/u)
    .filter(Boolean);

document.addEventListener("DOMContentLoaded", () => {
  const all = (selector) => document.querySelectorAll(`.bd-article ${selector}`);

  // On a phone, a row of a table of words becomes a card, in which each cell names its column.
  for (const table of all("table.table:not(.claims *, .set-up *)")) {
    const names = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    const cells = [...table.querySelectorAll("tbody td")];
    const words = cells.some((cell) => cell.cellIndex && cell.textContent.length > 30);
    if (!words) continue;
    table.classList.add("cards");
    for (const cell of cells) {
      const name = names[cell.cellIndex];
      if (names.length > 2 && name && cell.textContent.trim()) cell.dataset.column = name;
    }
  }

  // There several panels keep a size that can be read, and a tap fits them to the screen. One panel
  // starts fitted, since a part of it may hold none of its data.
  for (const image of all(".cell_output > img:not([style])")) {
    const frame = Object.assign(document.createElement("div"), { className: "plot" });
    frame.classList.toggle("whole", !/^[^.]* in \d+ panels\./.test(image.alt));
    image.replaceWith(frame);
    frame.append(image);
    frame.addEventListener("click", () => frame.classList.toggle("whole"));
  }

  // Whatever is wider than the page says so, and a keyboard can scroll it.
  const watcher = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      const wide = target.scrollWidth > target.clientWidth + 1;
      requestAnimationFrame(() => target.classList.toggle("wide", wide));
      target.tabIndex = wide ? 0 : -1;
    }
  });
  for (const frame of all(":is(.plot, .cell_output .text_html, .pst-scrollable-table-container)")) {
    watcher.observe(frame);
  }
});
