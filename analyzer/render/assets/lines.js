// Which lines the table lists, and in what order: the tree, the ranking, or what a search finds.
const table = {
  open: new Set([0]), ranking: false, sort: null, descending: false, printing: false, // what the reader chose
  metric: null, columns: [], lines: [], // what is drawn
};
const haystack = modules.name.map((name, index) => `${name} ${modules.kind[index]}`.toLowerCase());
const alphabet = new Intl.Collator("en", { numeric: true });

const searchWords = () => $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
const hasOwnPart = (index) => table.columns.some(({ metric }) => metric?.own[index]);

function sorted(lines) {
  const column = table.columns.find(({ key }) => key === table.sort);
  if (!column) return lines;
  const order = column.numeric ? compare : alphabet.compare, sign = table.descending ? -1 : 1;
  const valued = lines.map((line) => ({ line, value: column.value(line) }));
  return valued.sort((a, b) => sign * order(a.value, b.value)).map(({ line }) => line);
}

function treeLines() {
  const lines = [], pending = [{ index: 0, depth: 0 }];
  while (pending.length) {
    const line = pending.pop(), { index } = line, depth = line.depth + 1;
    lines.push(line);
    if (line.own || !table.open.has(index) || !children[index].length) continue;
    const inside = children[index].map((child) => ({ index: child, depth }));
    if (hasOwnPart(index)) inside.push({ index, depth, own: true });
    for (const next of sorted(inside).reverse()) pending.push(next);
  }
  return lines;
}

// A container is ranked by its own part alone, or it would always outrank what is costly inside it.
function rankedLines() {
  const lines = children.map((inside, index) => ({ index, own: inside.length > 0, flat: true }));
  const lacksTime = (line) => state.metric.key === "time" && wordOf(state.metric, line);
  return lines.filter((line) => (!line.own || hasOwnPart(line.index)) && !lacksTime(line));
}

// The lines, and how many there are without the search.
function listLines() {
  const words = searchWords();
  if (!table.ranking && !words.length) return { lines: treeLines(), outOf: children.length };
  const all = table.ranking ? rankedLines() : children.map((_, index) => ({ index, flat: true }));
  const found = all.filter(({ index }) => words.every((word) => haystack[index].includes(word)));
  return { lines: sorted(found), outOf: all.length };
}
