"use strict";
// The token viewer. It follows page.js in one script, and uses its `element`.
// Tokens are drawn as inline text, not as boxes, so that the browser joins Arabic letters across them and
// lays each line out in its own direction.
const PAGE = 600;
const GRAPHEMES = new Intl.Segmenter();
const EMOJI = /^\p{RGI_Emoji}$/v;
// What draws nothing, apart from white space, and from the joiners that Persian and Indic words need.
const INVISIBLE = /(?![\n\t]|(?<=[[\p{L}\p{M}]--\p{ASCII}])[\u200c\u200d])[\p{C}\p{Zl}\p{Zp}\p{DI}]/gv;
const MARKER = /^\s*(<.+>|\[.+\])$/;

function figure(number) {
  return number.toLocaleString("en");
}

function spelt(text) {
  const spell = (character) => {
    const hex = character.codePointAt(0).toString(16);
    return hex.length > 4 ? `\\U${hex.padStart(8, "0")}` : `\\u${hex.padStart(4, "0")}`;
  };
  const parts = Array.from(GRAPHEMES.segment(text), ({ segment }) => segment);
  return parts.map((part) => (EMOJI.test(part) ? part : part.replace(INVISIBLE, spell))).join("");
}

function unpack({ strings, samples }) {
  const token = ([index, id, ...names]) => {
    const [text, label, role, source, findings] = names.map((name) => strings[name]);
    return { index, id, text, label, role, source, findings };
  };
  return samples.map((sample) => ({ ...sample, turns: turnsOf(sample.tokens.map(token)) }));
}

// A turn is consecutive tokens of one role and source. Its chips are what can be drawn apart.
function turnsOf(tokens) {
  const turns = [];
  let last;
  for (const token of tokens) {
    if (token.index - 1 !== last?.index || token.role !== last.role || token.source !== last.source) {
      turns.push({ role: token.role, source: token.source, tokens: [] });
    }
    turns.at(-1).tokens.push(token);
    last = token;
  }
  return turns;
}

// The tokens that share one character, as a reader counts characters, make one chip.
function chipsOf(turn) {
  const whole = turn.tokens.map((token) => token.text ?? " ").join("");
  const starts = new Set(Array.from(GRAPHEMES.segment(whole), ({ index }) => index));
  const chips = [];
  let offset = 0;
  let last;
  for (const token of turn.tokens) {
    const joins = last?.text !== undefined && token.text !== undefined && (last.text === "" || !starts.has(offset));
    if (joins) chips.at(-1).push(token);
    else chips.push([token]);
    offset += (token.text ?? " ").length;
    last = token;
  }
  return chips;
}

function describeToken({ index, id, label, role, source, findings }) {
  const facts = [`token ${index}`, `id ${id}`, `label: ${label}`, `role: ${role ?? "unknown"}`];
  return [...facts, `source: ${source ?? "unknown"}`, findings].filter(Boolean).join(" · ");
}

function drawChip(tokens) {
  const text = tokens.map((token) => token.text).join("");
  const label = tokens.every((token) => token.label === tokens[0].label) ? tokens[0].label : "mixed";
  const chip = element("span", `token ${label}`, text ? spelt(text) : tokens[0].id);
  chip.classList.toggle("flagged", tokens.some((token) => token.findings));
  chip.classList.toggle("id", !text);
  chip.classList.toggle("break", text.startsWith("\n"));
  if (!text || MARKER.test(text)) chip.dir = "ltr";
  chip.dataset.index = tokens[0].index;
  chip.dataset.last = tokens.at(-1).index;
  chip.title = tokens.map(describeToken).join("\n");
  chip.tabIndex = -1;
  return chip;
}

function drawTurn(turn, chips, startsSource) {
  const run = element("div", startsSource ? "run new-source" : "run");
  const who = element("div", "who");
  who.append(
    element("b", turn.role === undefined ? "unknown" : "", turn.role ?? "? role unknown"),
    element("small", turn.source === undefined ? "unknown" : "", turn.source ?? "? source unknown"),
  );
  const text = element("div", "text");
  text.append(...chips.map(drawChip));
  run.append(who, text);
  if (turn.tokens.some((token) => token.text !== undefined)) {
    const plain = element("div", "plain", spelt(turn.tokens.map(({ id, text }) => text ?? `<id ${id}>`).join("")));
    const toggle = element("button", "", "Plain text");
    plain.hidden = true;
    toggle.ariaExpanded = false;
    toggle.onclick = () => {
      plain.hidden = !plain.hidden;
      toggle.ariaExpanded = !plain.hidden;
    };
    who.append(toggle);
    run.append(plain);
  }
  return run;
}

class TokenViewer {
  // A server's page sets this to a function of (sample, index) that gives the sample around that token.
  fetchAround = null;

  constructor(root) {
    this.root = root;
    this.samples = unpack(JSON.parse(root.querySelector("script").textContent));
    [this.select, this.position, this.remark, this.sides, this.detail] =
      ["select", "output", ".remark", ".sides", ".detail"].map((part) => root.querySelector(part));
    [this.previous, this.next, this.nextFinding] = root.querySelectorAll(".tools button");
    // The earlier version of a sample is drawn beside the later, so only the later one is offered.
    const earlier = new Set(this.samples.map((sample) => sample.before));
    this.offered = this.samples.filter((sample) => !earlier.has(sample.id));
    this.select.append(...this.offered.map((sample) => new Option(sample.id, sample.id)));
    this.select.onchange = () => this.show(this.offered[this.select.selectedIndex]);
    this.previous.onclick = () => this.turnPage(-1);
    this.next.onclick = () => this.turnPage(1);
    this.nextFinding.onclick = () => this.goTo(this.sample, this.findingAfter());
    this.sides.onclick = ({ target }) => target.matches(".token") && this.choose(target);
    this.sides.onkeydown = (event) => this.moveByKey(event);
    if (this.samples.length) this.show(this.offered[0]);
  }

  // The versions of a sample that are drawn together, the earlier first.
  versions(sample) {
    const earlier = this.samples.find((other) => other.id === sample.before);
    const later = this.samples.find((other) => other.before === sample.id);
    return [earlier, sample, later].filter(Boolean);
  }

  // Draw the page that holds the token with this index.
  show(sample, index = 0) {
    const versions = this.versions(sample);
    const indices = versions.flatMap((version) => version.tokens.map(([at]) => at));
    const held = [...new Set(indices)].sort((one, other) => one - other);
    const start = Math.floor(Math.max(held.indexOf(index), 0) / PAGE) * PAGE;
    const [first, last] = [held[start], held[Math.min(start + PAGE, held.length) - 1]];
    const length = Math.max(...versions.map((version) => version.length));
    this.sample = sample;
    this.chosen = (first ?? 0) - 1;
    this.neighbours = { "-1": held[start - 1], 1: held[start + PAGE] };
    if (this.fetchAround) {
      this.neighbours = { "-1": first > 0 ? first - 1 : undefined, 1: last + 1 < length ? last + 1 : undefined };
    }
    this.sides.replaceChildren(...versions.map((version, at) => {
      const side = this.drawSide(version, first, last);
      if (versions.length > 1) side.prepend(element("h3", "", at ? "After" : "Before"));
      return side;
    }));
    this.sides.querySelector(".token")?.setAttribute("tabindex", 0);
    this.select.selectedIndex = this.offered.indexOf(versions.at(-1));
    this.position.textContent = held.length ? `tokens ${first} to ${last} of ${figure(length)}` : "no tokens to show";
    this.remark.textContent = sample.note && `About the whole sample: ${sample.note}`;
    this.detail.textContent = "Choose a token for its id, label, role and source. The arrow keys move on.";
    this.previous.disabled = !this.pageBeside(-1);
    this.next.disabled = !this.pageBeside(1);
    this.nextFinding.disabled = this.findingAfter() === undefined;
  }

  drawSide(sample, first, last) {
    const side = element("div", "runs");
    side.dataset.sample = sample.id;
    const leaveOut = (count) => {
      if (count <= 0 || this.fetchAround) return;
      const text = `${figure(count)} ${count === 1 ? "token is" : "tokens are"} not in this page: sft show prints the whole sample.`;
      side.append(element("div", "gap note", text));
    };
    let before;
    for (const turn of sample.turns) {
      const [start, end] = [turn.tokens[0].index, turn.tokens.at(-1).index];
      if (end >= first && start <= last) {
        if (start >= first) leaveOut(start - (before ? before.tokens.at(-1).index + 1 : 0));
        turn.chips ??= chipsOf(turn);
        const chips = turn.chips.filter((chip) => chip.at(-1).index >= first && chip[0].index <= last);
        side.append(drawTurn(turn, chips, start > first && before && before.source !== turn.source));
        if (turn === sample.turns.at(-1) && end <= last) leaveOut(sample.length - end - 1);
      }
      before = turn;
    }
    return side;
  }

  // The sample and the token at which the page before or after this one lies, if there is one.
  pageBeside(step) {
    if (this.neighbours[step] !== undefined) return [this.sample, this.neighbours[step]];
    const sample = this.fetchAround ? undefined : this.offered[this.select.selectedIndex + step];
    return sample && [sample, step < 0 ? sample.tokens.at(-1)?.[0] : 0];
  }

  async turnPage(step) {
    const [sample, index] = this.pageBeside(step);
    this.show(await this.holding(sample, index), index);
  }

  async holding(sample, index) {
    const isHeld = sample.tokens.some(([at]) => at === index);
    return isHeld || index === undefined || !this.fetchAround ? sample : this.fetchAround(sample, index);
  }

  // The index of the next token at which some code starts.
  findingAfter() {
    const tokens = this.sample.turns.flatMap((turn) => turn.tokens);
    const codes = (token) => (token?.findings ? token.findings.split(", ") : []);
    const starts = (token, at) => codes(token).some((code) => !codes(tokens[at - 1]).includes(code));
    const found = tokens.find((token, at) => token.index > this.chosen && starts(token, at));
    return found?.index ?? this.sample.laterFinding ?? undefined;
  }

  async goTo(sample, index) {
    sample = await this.holding(sample, index);
    this.show(sample, index);
    const side = [...this.sides.children].find((side) => side.dataset.sample === sample.id);
    const holds = ({ dataset }) => Number(dataset.index) <= index && index <= Number(dataset.last);
    const chip = [...side.querySelectorAll(".token")].find(holds);
    if (chip) this.choose(chip);
    else if (index !== undefined) this.detail.textContent = `This page does not hold token ${index} of ${sample.id}.`;
    (chip ?? this.root).scrollIntoView({ block: chip ? "center" : "nearest" });
  }

  open(id, index) {
    const sample = this.samples.find((candidate) => candidate.id === id);
    if (sample) return this.goTo(sample, index);
    this.detail.textContent = `This page does not hold the sample ${id}.`;
    this.detail.scrollIntoView({ block: "nearest" });
  }

  choose(chip) {
    this.sides.querySelector(".current")?.classList.remove("current");
    this.sides.querySelector(".token[tabindex='0']")?.setAttribute("tabindex", -1);
    chip.classList.add("current");
    chip.tabIndex = 0;
    this.chosen = Number(chip.dataset.last);
    this.detail.textContent = chip.title;
    this.nextFinding.disabled = this.findingAfter() === undefined;
  }

  moveByKey(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1, Enter: 0 }[event.key];
    if (step === undefined || event.altKey || event.metaKey || !event.target.matches(".token")) return;
    const chips = [...this.sides.querySelectorAll(".token")];
    const chip = chips[chips.indexOf(event.target) + step] ?? event.target;
    this.choose(chip);
    chip.focus();
    event.preventDefault();
  }
}

const viewerRoot = document.getElementById("viewer");
const viewer = viewerRoot && new TokenViewer(viewerRoot);

for (const row of viewer ? document.querySelectorAll("tr[data-sample]") : []) {
  const { sample, token } = row.dataset;
  row.addEventListener("chosen", () => viewer.open(sample, token === "" ? undefined : Number(token)));
}
