// Copied rows go to the clipboard as a table: with tabs for text, and as HTML for spreadsheets and documents.
// They come from the lines and not from the elements, so names are whole, and rows that are not drawn are included.

// As in the CSV, text that a spreadsheet would run as a formula gets an apostrophe before it.
const inert = (text) => (/^\s*[=+\-@]/.test(text.normalize("NFKC")) ? `'${text}` : text);

function putOnClipboard(event, lines, withHeader) {
  const rows = lines.map((line) => table.columns.map((column) => inert(column.text(line))));
  if (withHeader) rows.unshift(table.columns.map(({ label }) => label));
  const markup = element("table");
  for (const cells of rows) markup.append(element("tr", {}, ...cells.map((text) => element("td", {}, text))));
  event.clipboardData.setData("text/plain", rows.map((cells) => `${cells.join("\t")}\n`).join(""));
  event.clipboardData.setData("text/html", markup.outerHTML);
  event.preventDefault();
}

// Text within one cell is copied as it is. So is a selection with neither end in the table's card, such as the page.
function copySelection(event) {
  const selection = getSelection(), range = selection.isCollapsed ? null : selection.getRangeAt(0);
  if (!range?.intersectsNode($("rows"))) return;
  if (![range.startContainer, range.endContainer].some((end) => $("modules").contains(end))) return;
  const touched = [...$("rows").querySelectorAll("#head, .row")].filter((row) => range.intersectsNode(row));
  const cells = touched.flatMap((row) => [...row.cells]).filter((cell) => hasSelectedText(range, cell));
  if (cells.length < 2) return;
  const [first, last] = [cells[0], cells.at(-1)].map(({ parentElement: row }) => Number(row.dataset.at ?? -1));
  const reachesEnd = range.comparePoint($("rows"), $("rows").childNodes.length) === 0;
  putOnClipboard(event, table.lines.slice(Math.max(first, 0), reachesEnd ? undefined : last + 1), first < 0);
}

// A range that ends at the very start of a cell touches the cell, and holds nothing of it.
function hasSelectedText(range, cell) {
  const part = new Range();
  part.selectNodeContents(cell);
  if (cell.contains(range.startContainer)) part.setStart(range.startContainer, range.startOffset);
  if (cell.contains(range.endContainer)) part.setEnd(range.endContainer, range.endOffset);
  return range.intersectsNode(cell) && part.toString() !== "";
}

// execCommand, because a sandboxed frame, as in a notebook, may not use navigator.clipboard.
function copyAll() {
  document.oncopy = (event) => putOnClipboard(event, table.lines, true);
  $("copy").textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.oncopy = copySelection;
  setTimeout(() => ($("copy").textContent = "Copy"), 1500);
}

document.oncopy = copySelection;
$("copy").onclick = copyAll;
$("modules").onkeydown = (event) => {
  if (event.key !== "a" || !(event.ctrlKey || event.metaKey) || event.target === $("search")) return;
  getSelection().selectAllChildren($("rows"));
  event.preventDefault();
};
