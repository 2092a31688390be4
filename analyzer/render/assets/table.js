// The table's heading and its controls.
const OPEN_AT_FIRST = 40, REVEALED_AT = 90, TOP = null;

// Largest or A first, then the reverse, then the model's own order again.
function sortBy(column) {
  if (table.sort !== column.key) Object.assign(table, { sort: column.key, descending: !!column.numeric });
  else if (table.descending === !!column.numeric) table.descending = !table.descending;
  else table.sort = null;
  drawTable(TOP);
}

// The browser takes a heading that has scrolled under the names to be in view, and would leave the focus hidden there.
function uncover(cell) {
  const covered = $("head").firstChild.getBoundingClientRect().right - cell.getBoundingClientRect().left;
  if (cell.cellIndex && covered > 0) $("grid").scrollLeft -= covered;
}

function heading(column) {
  const button = element("button", { id: `sort-${column.key}`, onclick: () => sortBy(column) }, column.label);
  const cell = element("th", { className: column.numeric ? "number" : "", scope: "col" }, button);
  button.addEventListener("keyup", ({ key }) => key === "Tab" && uncover(cell));
  if (column.key === table.sort) cell.setAttribute("aria-sort", table.descending ? "descending" : "ascending");
  return cell;
}

function describeLines(outOf) {
  const search = searchWords().join(" "), isTree = !table.ranking && !search;
  const onlyTimed = data.profile && state.metric.key === "time";
  $("found").textContent = search ? `${exact(table.lines.length)} of ${exact(outOf)}` : exact(outOf);
  $("listed").textContent = [
    search && `Matching “${search}”.`,
    table.ranking && `Every ${onlyTimed ? "layer that has a time" : "layer"}, without its children.`,
    isTree && table.sort && "Sorted within each parent; Ranking sorts all layers.",
    `Share is of the whole model's ${inSentence(state.metric.label)}.`,
    table.lines.some(({ own }) => own) && "(own) is the part of a module that is in none of its children.",
  ].filter(Boolean).join(" ");
  $("tree").setAttribute("aria-pressed", !table.ranking);
  $("ranking").setAttribute("aria-pressed", table.ranking);
  $("expand").disabled = $("collapse").disabled = table.ranking;
}

const inSentence = (label) => label.replace(/^[A-Z](?=[a-z])/, (letter) => letter.toLowerCase());

// Elements are made anew, so the keyboard's focus is carried over by id.
function drawTable(place = currentPlace()) {
  const focused = document.activeElement.id, { scrollLeft } = $("grid");
  table.metric = state.metric;
  table.columns = chooseColumns();
  if (table.sort && !table.columns.some(({ key }) => key === table.sort)) sortByDefault();
  const { lines, outOf } = listLines();
  table.lines = lines;
  $("head").replaceChildren(...table.columns.map(heading));
  describeLines(outOf);
  drawRows(place);
  $("grid").scrollLeft = scrollLeft;
  if (focused) ($(focused) ?? $("grid")).focus({ preventScroll: true });
}

// Only another metric changes the rows. A zoom, a new theme or a new width leaves them, and a selection in them, alone.
function updateTable() {
  if (table.metric !== state.metric) drawTable(table.sort ? TOP : currentPlace());
  else $("rows").querySelectorAll(".row").forEach(markIfChosen);
}

function sortByDefault() {
  Object.assign(table, { sort: table.ranking ? "share" : null, descending: true });
}

function showRanking(ranking) {
  table.ranking = ranking;
  sortByDefault();
  drawTable(TOP);
}

function toggle(index) {
  if (!table.open.delete(index)) table.open.add(index);
  drawTable();
}

function reveal(index) {
  for (const ancestor of lineage(index)) table.open.add(ancestor);
  drawTable();
  const at = table.lines.findIndex((line) => line.index === index);
  if (at >= 0) scrollToPlace({ at, offset: REVEALED_AT });
}

function openOnly(indices) {
  table.open = new Set(indices);
  $("search").value = "";
  drawTable(TOP);
}

// As many levels start open as give a short table.
for (let level = children[0], count = level.length; level.length; ) {
  const next = level.flatMap((index) => children[index]);
  if ((count += next.length) > OPEN_AT_FIRST) break;
  level.forEach((index) => table.open.add(index));
  level = next;
}

$("tree").onclick = () => showRanking(false);
$("ranking").onclick = () => showRanking(true);
$("expand").onclick = () => openOnly(children.keys());
$("collapse").onclick = () => openOnly([0]);
$("search").oninput = () => drawTable(TOP);
$("exact").onchange = narrow.onchange = () => drawTable();
// After Back, the browser puts the search box and Exact back as they were, and fires no event on them.
addEventListener("pageshow", () => drawTable());
views.push(updateTable);
