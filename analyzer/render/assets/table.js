// The table. Only the rows in sight exist as elements.
const ROW = 30, SPARE_ROWS = 8, IN_SIGHT = 20, OPEN_AT_FIRST = 40;
const table = { open: new Set([0]), sort: null, descending: false, lines: [], columns: [] };
const unknownIn = new Map();
for (const [index, operator, calls] of data.unknown) {
  unknownIn.set(index, [...(unknownIn.get(index) ?? []), `${operator} x${calls}`]);
}
const haystack = modules.name.map((name, index) => `${name} ${modules.kind[index]}`.toLowerCase());
const alphabet = new Intl.Collator("en", { numeric: true });

const sortable = (amount) => (typeof amount === "string" ? BigInt(amount) : amount);
const byAmount = (amounts) => (a, b) => compare(sortable(amounts[a]), sortable(amounts[b]));

function amountCell(amount, unit) {
  const text = ($("exact").checked ? exact : brief)(amount, unit);
  return element("span", { className: Number(amount) ? "number" : "number faint", title: exact(amount, unit) }, text);
}

function nameCell({ index, own, depth, flat }) {
  const cell = element("span", { className: "name", style: `padding-left: ${4 + 16 * Math.min(depth, 12)}px` });
  if (own) {
    const title = "The part of the module that is in none of its children";
    cell.append(span("twist"), element("span", { className: "label faint", title }, "(own)"));
    return cell;
  }
  let twist = span("twist");
  if (children[index].length && !flat) {
    twist = element("button", { className: "twist", id: `twist-${index}`, onclick: () => toggle(index) });
    twist.setAttribute("aria-expanded", table.open.has(index));
    twist.setAttribute("aria-label", `Children of ${fullName(index)}`);
  }
  const label = { className: "label", id: `label-${index}`, title: fullName(index) };
  const zoomIn = element("button", label, flat ? fullName(index) : shortName(index));
  zoomIn.onclick = () => choose({ focus: index });
  cell.append(twist, dot(categoryOf(index)), zoomIn);
  if (modules.uncalled[index]) cell.append(span("badge faint", "uncalled"));
  if (unknownIn.has(index)) {
    const title = unknownIn.get(index).join(", ");
    cell.append(element("span", { className: "badge unknown", title }, "unknown operator"));
  }
  return cell;
}

function shareCell(line) {
  const amount = amountOf(state.metric, line), whole = state.metric.totals[0];
  const bar = track(Number(amount) / Number(whole), categoryOf(line.index, line.own));
  return span("share", bar, span("number", share(amount, whole)));
}

function chooseColumns() {
  const widthOf = (largest, unit) => ($("exact").checked ? Math.max(84, 20 + 8.3 * exact(largest, unit).length) : 84);
  const text = (label, values, width) => ({
    label,
    width,
    order: (a, b) => alphabet.compare(values[a], values[b]),
    cell: ({ index, own }) => element("span", { className: "faint", title: values[index] }, own ? "" : values[index]),
  });
  const onRequest = ["activations", "bytes"];
  const shown = data.metrics.filter((metric) => metric === state.metric || !onRequest.includes(metric.key));
  const amounts = shown.map((metric) => ({
    label: metric.label,
    metric,
    numeric: true,
    width: Math.max(22 + 8 * metric.label.length, widthOf(metric.totals[0], metric.unit)),
    order: byAmount(metric.totals),
    cell: (line) => amountCell(amountOf(metric, line), metric.unit),
  }));
  if (data.predicted) {
    const { bounds, ownBounds } = data.predicted;
    const cell = ({ index, own }) => {
      const bound = (own ? ownBounds : bounds)[index];
      return element("span", { className: "faint", title: bound }, bound.split(",")[0]); // the largest share
    };
    amounts.splice(1, 0, { ...text("Predicted bound", bounds, 136), cell }); // after the time, which is first
  }
  const sizes = modules.outputBytes;
  return [
    { ...text("Module", modules.name, 210), grow: 3, cell: nameCell },
    { ...text("Type", modules.kind, 110), grow: 1.3 },
    { label: "Share", numeric: true, width: 110, grow: 1, order: byAmount(state.metric.totals), cell: shareCell },
    ...amounts,
    { ...text("Output shape", modules.shape, 120), grow: 1 },
    {
      label: "Output",
      numeric: true,
      width: widthOf(sizes.reduce((a, b) => (sortable(b) > sortable(a) ? b : a)), "bytes"),
      order: byAmount(sizes),
      cell: ({ index, own }) => (own || !modules.shape[index] ? span("") : amountCell(sizes[index], "bytes")),
    },
  ];
}

// Largest or A first, then the reverse, then the model's own order again.
function sortBy(column) {
  if (table.sort !== column.label) Object.assign(table, { sort: column.label, descending: !!column.numeric });
  else if (table.descending === !!column.numeric) table.descending = !table.descending;
  else table.sort = null;
  drawTable();
}

function listLines() {
  const order = table.columns.find((column) => column.label === table.sort)?.order;
  const sorted = (indices) => (order ? [...indices].sort(table.descending ? (a, b) => order(b, a) : order) : indices);
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  if (words.length) {
    const found = [...haystack.keys()].filter((index) => words.every((word) => haystack[index].includes(word)));
    $("found").textContent = `${exact(found.length)} of ${exact(haystack.length)}`;
    return sorted(found).map((index) => ({ index, depth: 0, flat: true }));
  }
  $("found").textContent = exact(haystack.length);
  const lines = [], pending = [{ index: 0, depth: 0 }];
  while (pending.length) {
    const line = pending.pop(), { index } = line, depth = line.depth + 1;
    lines.push(line);
    if (line.own || !table.open.has(index) || !children[index].length) continue;
    if (table.columns.some(({ metric }) => metric?.own[index])) pending.push({ index, depth, own: true });
    for (const child of [...sorted(children[index])].reverse()) pending.push({ index: child, depth });
  }
  return lines;
}

// Elements are made anew, so the keyboard's place is carried over by id.
function drawRows(focused = document.activeElement.id) {
  const first = Math.max(0, Math.floor($("grid").scrollTop / ROW) - SPARE_ROWS);
  const rows = table.lines.slice(first, first + IN_SIGHT + 2 * SPARE_ROWS).map((line, at) => {
    const chosen = state.focus && line.index === state.focus && !line.own;
    const cells = table.columns.map((column) => Object.assign(column.cell(line), { role: "cell" }));
    const style = `top: ${(first + at) * ROW}px`;
    return element("div", { className: chosen ? "row chosen" : "row", role: "row", style }, ...cells);
  });
  $("rows").replaceChildren(...rows);
  $(focused)?.focus({ preventScroll: true });
}

function drawTable() {
  const columns = (table.columns = chooseColumns()), style = $("grid").style, focused = document.activeElement.id;
  const sizeOf = ({ width, grow }) => (grow ? `minmax(${width}px, ${grow}fr)` : `${width}px`);
  style.setProperty("--columns", columns.map(sizeOf).join(" "));
  style.setProperty("--least", `${columns.reduce((sum, column) => sum + column.width, 0)}px`);
  const heading = (column, at) => {
    const button = element("button", { id: `sort-${at}`, onclick: () => sortBy(column) }, column.label);
    const cell = element("span", { className: column.numeric ? "number" : "", role: "columnheader" }, button);
    if (column.label === table.sort) cell.setAttribute("aria-sort", table.descending ? "descending" : "ascending");
    return cell;
  };
  $("head").replaceChildren(...columns.map(heading));
  table.lines = listLines();
  $("rows").style.height = `${table.lines.length * ROW}px`;
  $("rows").replaceChildren(); // or old rows would hold the scroll position beyond the new end
  drawRows(focused);
}

function toggle(index) {
  if (!table.open.delete(index)) table.open.add(index);
  drawTable();
}

function reveal(index) {
  for (const ancestor of lineage(index)) table.open.add(ancestor);
  drawTable();
  $("grid").scrollTop = (table.lines.findIndex((line) => line.index === index) - 2) * ROW;
}

function openOnly(indices) {
  table.open = new Set(indices);
  $("search").value = "";
  drawTable();
}

// As many levels start open as give a short table.
for (let level = children[0], count = level.length; level.length; ) {
  const next = level.flatMap((index) => children[index]);
  if ((count += next.length) > OPEN_AT_FIRST) break;
  level.forEach((index) => table.open.add(index));
  level = next;
}

$("grid").onscroll = () => drawRows();
$("exact").onchange = drawTable;
$("expand").onclick = () => openOnly(children.keys());
$("collapse").onclick = () => openOnly([0]);
$("search").oninput = () => {
  $("grid").scrollTop = 0;
  drawTable();
};
views.push(drawTable);
