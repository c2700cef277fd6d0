"use strict";
// The token viewer. It follows page.js in one script, and uses its `element`.
const PAGE = 400;

function tokenViewer(root) {
  const { strings, samples } = JSON.parse(root.querySelector("script").textContent);
  const [select, position, runs, detail] = ["select", "output", ".runs", ".detail"].map((s) => root.querySelector(s));
  const [previous, next] = root.querySelectorAll("[data-step]");
  const pages = (sample) => Math.max(1, Math.ceil(samples[sample].tokens.length / PAGE));
  let at = { sample: 0, page: 0 };

  function newRun(role, source, startsSource) {
    const run = element("div", startsSource ? "run new-source" : "run");
    const who = element("div", "who");
    who.append(
      element("b", role === undefined ? "unknown" : "", role ?? "? role unknown"),
      element("small", source === undefined ? "unknown" : "", source ?? "? source unknown"),
    );
    run.append(who, element("div", ""));
    runs.append(run);
    return run.lastChild;
  }

  function show(sample, page) {
    at = { sample, page };
    const { tokens, length, note } = samples[sample];
    const shown = tokens.slice(page * PAGE, (page + 1) * PAGE);
    runs.replaceChildren();
    let last, run;
    for (const [index, id, ...names] of shown) {
      const [text, label, role, source, findings] = names.map((name) => strings[name]);
      const gap = last && index !== last.index + 1;
      if (gap) runs.append(element("div", "run note", `${index - last.index - 1} not shown`));
      if (!last || gap || role !== last.role || source !== last.source) {
        run = newRun(role, source, last && source !== last.source);
      }
      last = { index, role, source };
      const chip = element("button", `token ${label}${findings ? " flagged" : ""}`, text || String(id));
      chip.dataset.index = index;
      chip.title = [
        `token ${index}`, `id ${id}`, `label: ${label}`, `role: ${role ?? "unknown"}`, `source: ${source ?? "unknown"}`, findings,
      ].filter(Boolean).join(" · ");
      chip.onclick = () => choose(chip);
      run.append(chip);
    }
    select.selectedIndex = sample;
    position.textContent = shown.length ? `tokens ${shown[0][0]} to ${last.index} of ${length}` : "no tokens to show";
    detail.textContent = note || "Click a token for its id, label, role and source.";
    previous.disabled = sample === 0 && page === 0;
    next.disabled = sample === samples.length - 1 && page === pages(sample) - 1;
  }

  function choose(chip) {
    runs.querySelector(".current")?.classList.remove("current");
    chip.classList.add("current");
    detail.textContent = chip.title;
  }

  select.append(...samples.map((sample) => element("option", "", sample.id)));
  select.onchange = () => show(select.selectedIndex, 0);
  previous.onclick = () => (at.page ? show(at.sample, at.page - 1) : show(at.sample - 1, pages(at.sample - 1) - 1));
  next.onclick = () => (at.page + 1 < pages(at.sample) ? show(at.sample, at.page + 1) : show(at.sample + 1, 0));
  show(0, 0);

  return function goTo(id, index) {
    const sample = samples.findIndex((candidate) => candidate.id === id);
    const place = samples[sample]?.tokens.findIndex((token) => String(token[0]) === index) ?? -1;
    if (sample >= 0) show(sample, Math.floor(Math.max(place, 0) / PAGE));
    const chip = place >= 0 && runs.querySelector(`[data-index="${index}"]`);
    if (chip) choose(chip);
    else if (sample < 0 || index) detail.textContent = `This page does not hold that part of sample ${id}.`;
    (chip || (sample < 0 ? detail : root)).scrollIntoView({ block: chip ? "center" : "nearest" });
  };
}

const viewer = document.getElementById("viewer");
const goToToken = viewer && tokenViewer(viewer);

for (const row of goToToken ? document.querySelectorAll("tr[data-sample]") : []) {
  row.addEventListener("chosen", () => goToToken(row.dataset.sample, row.dataset.token));
}
