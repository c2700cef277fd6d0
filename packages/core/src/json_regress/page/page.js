"use strict";
// Text from the inputs enters the document only through textContent.

function element(tag, className, text) {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text ?? "";
  return made;
}

// Tab stops at one finding of a table, and the arrow keys go to the others, so a long table is no maze.
function makeTabStop(table, chosen) {
  for (const row of table.querySelectorAll("tr.finding")) row.tabIndex = row === chosen ? 0 : -1;
}

const visibleFindings = (table) => [...table.querySelectorAll("tr.finding:not([hidden])")];

function filterRows(input) {
  const wanted = input.value.toLowerCase();
  const section = input.closest("section");
  let shown = 0;
  for (const body of section.querySelectorAll("tbody")) {
    const group = body.querySelector(".group");
    const rows = [...body.querySelectorAll("tr:not(.group, .diff)")];
    for (const row of rows) {
      const diff = row.nextElementSibling?.matches(".diff") ? row.nextElementSibling : null;
      const texts = [group, ...row.cells, diff].map((part) => part?.textContent ?? "");
      row.hidden = !texts.join(" ").toLowerCase().includes(wanted);
      if (diff) diff.hidden = row.hidden;
      shown += !row.hidden;
    }
    body.hidden = rows.every((row) => row.hidden);
  }
  const among = section.querySelector(".part") ? " among those listed" : "";
  section.querySelector("output").textContent = wanted ? `${shown} shown${among}` : "";
  makeTabStop(section, visibleFindings(section)[0]);
}

function prepareTable(table) {
  // On a narrow screen each cell stands under the name of its column.
  const names = [...table.querySelectorAll("thead th")].map((head) => head.textContent);
  for (const cell of table.querySelectorAll("tr:not(.diff) > td")) cell.dataset.column = names[cell.cellIndex] ?? "";
  makeTabStop(table, visibleFindings(table)[0]);
  table.addEventListener("click", (event) => {
    const row = event.target.closest("tr.finding");
    // A click that ends a selection of text is somebody copying a value.
    if (!row || (event.isTrusted && String(getSelection()))) return;
    makeTabStop(table, row);
    row.classList.toggle("open");
    row.dispatchEvent(new Event("chosen"));
  });
  table.addEventListener("keydown", (event) => {
    const rows = visibleFindings(table);
    const at = rows.indexOf(event.target);
    if (at < 0 || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (event.key === "Enter") rows[at].click();
    const next = { ArrowDown: rows[at + 1], ArrowUp: rows[at - 1], Home: rows[0], End: rows.at(-1) }[event.key];
    if (!next) return;
    event.preventDefault();
    makeTabStop(table, next);
    next.focus();
  });
}

function preparePanels(select) {
  const panels = select.closest("section").querySelectorAll(":scope > .panel");
  const show = () => panels.forEach((panel, index) => (panel.hidden = select.selectedIndex < panels.length && index !== select.selectedIndex));
  select.addEventListener("change", show);
  show();
}

for (const input of document.querySelectorAll("input[type=search]")) input.oninput = () => filterRows(input);
document.querySelectorAll(".scroll > table").forEach(prepareTable);
document.querySelectorAll("select.picker").forEach(preparePanels);
