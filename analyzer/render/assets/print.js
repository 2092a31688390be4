// On paper the table has all its lines, and a font that is small enough for all its columns. Paper is light.
let beforePrinting = null;

// The table's narrowest width in em, with names as wide as page.css lets them be on paper.
function widthInEms() {
  const { style } = $("rows");
  style.cssText = "width: 0; --widest-name: 28em; --step: 1.2em; font-size: 13px";
  const ems = $("rows").offsetWidth / 13;
  style.cssText = "";
  return ems;
}

function startPrinting() {
  if (table.printing) return;
  beforePrinting = { dark: document.documentElement.dataset.theme === "dark", place: currentPlace() };
  table.printing = true;
  if (beforePrinting.dark) setTheme(false);
  drawTable(TOP);
  $("grid").style.setProperty("--printed-ems", widthInEms());
}

function stopPrinting() {
  if (!table.printing) return;
  table.printing = false;
  if (beforePrinting.dark) setTheme(true);
  drawTable(beforePrinting.place);
}

addEventListener("beforeprint", startPrinting);
addEventListener("afterprint", stopPrinting);
matchMedia("print").onchange = ({ matches }) => (matches ? startPrinting() : stopPrinting());
