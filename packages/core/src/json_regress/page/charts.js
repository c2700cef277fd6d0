// Reading a chart's values by pointer, touch or keyboard. readout.py writes the data.

// A value with as many digits as tell it from the others, and at least six.
function distinct(value, others) {
  if (typeof value !== "number") return value;
  if (Number.isSafeInteger(value)) return value.toLocaleString("en");
  const unequal = others.filter((other) => typeof other === "number" && other !== value);
  let digits = 6;
  while (digits < 17 && unequal.some((other) => other.toPrecision(digits) === value.toPrecision(digits))) digits++;
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-4 ? rounded.toExponential() : String(rounded);
}

function readable(figure) {
  const [plot, frame, cursor, readout] = [".plot", ".frame", ".cursor", ".readout"].map((s) => figure.querySelector(s));
  let chart, column, row = 0;
  // A page may have hundreds of charts, so each is parsed only when somebody turns to it.
  const load = () => (chart ??= JSON.parse(figure.querySelector("template").content.textContent));
  const within = (index, list) => Math.max(0, Math.min(index, list.length - 1));

  function read(newColumn, newRow) {
    const { places, positions, rows, isGrid } = chart;
    if (!places.length || !rows.length) return;
    [column, row] = [within(newColumn, places), within(newRow, rows)];
    const near = rows.flatMap(([, values]) => values.slice(Math.max(column - 1, 0), column + 2));
    const present = (isGrid ? [rows[row]] : rows).filter(([, values]) => values[column] != null);
    const texts = present.map(([name, values]) => `${name}: ${distinct(values[column], near)}`);
    readout.textContent = [places[column], ...texts].join(" · ");
    const [width, height] = isGrid ? [1 / places.length, 1 / rows.length] : [0.002, 1];
    const box = { x: positions[column] - width / 2, y: isGrid ? row * height : 0, width, height };
    for (const [name, share] of Object.entries(box)) cursor.setAttribute(name, `${share * 100}%`);
  }

  function point(event) {
    const { positions, rows } = load();
    const box = frame.getBoundingClientRect();
    const distance = (index) => Math.abs(positions[index] - (event.clientX - box.left) / box.width);
    const nearest = positions.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0);
    read(nearest, Math.floor(((event.clientY - box.top) / box.height) * rows.length));
  }

  plot.addEventListener("pointerdown", point);
  plot.addEventListener("pointermove", point);
  plot.addEventListener("focus", () => read(column ?? load().start, row));
  plot.addEventListener("keydown", (event) => {
    const all = load().places.length;
    const leap = Math.ceil(all / 20);
    const moves = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], PageUp: [-leap, 0], PageDown: [leap, 0], Home: [-all, 0], End: [all, 0] };
    if (chart.isGrid) Object.assign(moves, { ArrowUp: [0, -1], ArrowDown: [0, 1] });
    const move = moves[event.key];
    if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    read(column + move[0], row + move[1]);
  });
}

document.querySelectorAll("figure").forEach(readable);
