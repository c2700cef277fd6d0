"use strict";
// Text from the inputs enters the document only through textContent.

function element(tag, className, text) {
  const made = document.createElement(tag);
  made.className = className;
  made.textContent = text ?? "";
  return made;
}

function filterRows(input) {
  const wanted = input.value.toLowerCase();
  const section = input.closest("section");
  let shown = 0;
  for (const body of section.querySelectorAll("tbody")) {
    const group = body.querySelector(".group");
    const rows = [...body.querySelectorAll("tr:not(.group)")];
    for (const row of rows) {
      const texts = [group, ...row.cells].map((part) => part?.textContent ?? "");
      row.hidden = !texts.join(" ").toLowerCase().includes(wanted);
      shown += !row.hidden;
    }
    body.hidden = rows.every((row) => row.hidden);
  }
  section.querySelector("output").textContent = wanted ? `${shown} shown` : "";
}

for (const input of document.querySelectorAll("input[type=search]")) input.oninput = () => filterRows(input);
for (const row of document.querySelectorAll("tr.finding")) {
  row.onclick = () => {
    if (String(getSelection())) return;
    row.classList.toggle("open");
    row.dispatchEvent(new Event("chosen"));
  };
  row.addEventListener("keydown", (event) => {
    if (event.key === "Enter") row.click();
  });
}
