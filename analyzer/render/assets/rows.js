// The lines as table rows, in batches of one <tbody> each. A short table is drawn whole. In a long one, a batch out of
// sight is an empty space of its height. Scrolling never remakes a drawn row, so the focus and the selection survive.
const BATCH = 20, DRAWN_WHOLE = 400, ROW_HEIGHT = 30, BEYOND_SIGHT = 240;
const batches = () => [...$("rows").tBodies];
const isDrawn = (batch) => batch.className !== "space";

function cellOf(column, line) {
  const cell = element("td", {}, (column.content ?? column.text)(line));
  cell.classList.toggle("number", !!column.numeric);
  cell.classList.toggle("faint", !!column.faint?.(line));
  if (column.tip) cell.title = column.tip(line);
  return cell;
}

function markIfChosen(row) {
  const { index, own, flat } = table.lines[row.dataset.at];
  row.classList.toggle("chosen", index > 0 && index === state.focus && (!own || !!flat));
}

function rowAt(at) {
  const row = element("tr", { className: "row" }, ...table.columns.map((column) => cellOf(column, table.lines[at])));
  row.dataset.at = at;
  markIfChosen(row);
  return row;
}

function drawBatch(batch) {
  if (isDrawn(batch)) return;
  const first = Number(batch.dataset.first);
  batch.replaceChildren(...table.lines.slice(first, first + BATCH).map((_, offset) => rowAt(first + offset)));
  batch.className = "";
}

function emptyBatch(batch, height) {
  const space = element("td", { colSpan: table.columns.length, style: `height: ${height}px` });
  batch.replaceChildren(element("tr", {}, space));
  batch.className = "space";
}

// The batches in which the reader's focus and both ends of the selection lie.
function batchesInUse() {
  const { anchorNode, focusNode } = getSelection(), nodes = [document.activeElement, anchorNode, focusNode];
  return batches().filter((batch) => nodes.some((node) => batch.contains(node)));
}

function drawInSight() {
  if (table.lines.length <= DRAWN_WHOLE || table.printing) return batches().forEach(drawBatch);
  const sight = $("grid").getBoundingClientRect(), inUse = batchesInUse();
  for (const [batch, box] of batches().map((batch) => [batch, batch.getBoundingClientRect()])) {
    if (box.bottom > sight.top - BEYOND_SIGHT && box.top < sight.bottom + BEYOND_SIGHT) drawBatch(batch);
    else if (isDrawn(batch) && !inUse.includes(batch)) emptyBatch(batch, box.height);
  }
}

const below = (row) => row.getBoundingClientRect().top - $("grid").getBoundingClientRect().top;

// The reader's place: the first line in sight, and how far its row is below the table's top edge.
function currentPlace() {
  const row = $("grid").scrollTop && [...$("rows").querySelectorAll(".row")].find((row) => below(row) >= 0);
  return row ? { at: Number(row.dataset.at), offset: below(row) } : null;
}

function scrollToPlace({ at, offset }) {
  const line = Math.min(at, table.lines.length - 1), batch = batches()[Math.floor(line / BATCH)];
  drawBatch(batch);
  const align = () => ($("grid").scrollTop += below(batch.rows[line % BATCH]) - offset);
  align();
  drawInSight();
  align(); // a row whose name wraps is taller than the space that was kept for it
}

// Makes all rows anew, and scrolls to `place`, or to the top without one.
function drawRows(place) {
  const spaces = [];
  for (let first = 0; first < table.lines.length; first += BATCH) {
    const batch = element("tbody");
    batch.dataset.first = first;
    emptyBatch(batch, ROW_HEIGHT * Math.min(BATCH, table.lines.length - first));
    spaces.push(batch);
  }
  batches().forEach((batch) => batch.remove());
  $("rows").append(...spaces);
  if (place && spaces.length) return scrollToPlace(place);
  $("grid").scrollTop = 0;
  drawInSight();
}

$("grid").onscroll = drawInSight;
