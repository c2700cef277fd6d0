// An audit's page: the list of all samples, and a viewer that fetches the one that is asked for.
const samples = document.getElementById("samples");
const [form, entries, count] = ["form", ".entries", "output"].map((part) => samples.querySelector(part));
const [codeFilter, roleFilter] = samples.querySelectorAll("select");
const [earlier, later] = samples.querySelectorAll(".tools > button");
const pageSamples = Number(samples.dataset.page);
// Answers may overtake each other, so only that to the last question of each kind is drawn.
const asked = { sample: 0, samples: 0 };

async function askLatest(path, query) {
  const mine = ++asked[path];
  const answer = await ask(path, query);
  return mine === asked[path] ? answer : undefined;
}

async function fetchSample(query) {
  const answer = await askLatest("sample", query);
  if (!answer) return undefined;
  say("");
  const [sample] = unpack(answer.data);
  Object.assign(sample, { ordinal: answer.ordinal, focus: answer.focus ?? undefined, laterFinding: answer.later_finding });
  viewer.select.replaceChildren(new Option(sample.id, sample.id));
  viewer.offered = [sample];
  markOpenEntry();
  return sample;
}

async function openSample(query) {
  const sample = await fetchSample(query);
  if (sample) await viewer.goTo(sample, sample.focus);
}

function markOpenEntry() {
  for (const button of entries.querySelectorAll("button")) {
    button.ariaCurrent = Number(button.dataset.ordinal) === viewer.offered[0]?.ordinal;
  }
}

function drawEntry({ ordinal, id, tokens, labels, codes }) {
  const button = element("button", "");
  button.dataset.ordinal = ordinal;
  button.append(
    element("b", "", id),
    element("span", "", `${figure(tokens)} tokens, ${figure(labels)} with a label`),
    element("span", "codes", codes.join(", ")),
  );
  button.onclick = () => openSample({ ordinal, code: codeFilter.value });
  const item = element("li", "");
  item.append(button);
  return item;
}

async function listSamples(start) {
  const listing = await askLatest("samples", { code: codeFilter.value, role: roleFilter.value, start });
  if (!listing) return undefined;
  const end = start + listing.entries.length;
  entries.replaceChildren(...listing.entries.map(drawEntry));
  entries.scrollTop = 0;
  markOpenEntry();
  count.textContent = listing.total ? `${figure(start + 1)} to ${figure(end)} of ${figure(listing.total)}` : "no sample";
  earlier.disabled = start === 0;
  later.disabled = end >= listing.total;
  earlier.onclick = () => listSamples(start - pageSamples);
  later.onclick = () => listSamples(end);
  return listing;
}

viewer.root.closest("section").before(samples);
viewer.fetchAround = async (sample, token) => (await fetchSample({ ordinal: sample.ordinal, token })) ?? sample;
viewer.open = (name, token) => {
  const [ordinal, code] = name.split(" ");
  return openSample({ ordinal, code, token });
};
form.onsubmit = (event) => {
  event.preventDefault();
  openSample({ id: form.querySelector("input").value });
};
codeFilter.onchange = roleFilter.onchange = () => listSamples(0);

listSamples(0).then(async (listing) => {
  viewer.root.closest("section").hidden = listing?.total === 0;
  const first = listing?.total && !asked.sample && (await fetchSample({ ordinal: 0, token: 0 }));
  if (first) viewer.show(first);
});
