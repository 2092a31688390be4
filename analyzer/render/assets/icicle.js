// The module tree as an icicle. Neighbours too thin to see are drawn as one block, so the work is bound by pixels.
const LEVEL = 31, MOST_LEVELS = 9, THINNEST = 3, SHORTEST_CUT = 3, LONGEST_CUT = 40;
const isBranch = (block) => !block.own && children[block.index].length > 0;

function layOut(width) {
  const totals = state.metric.totals, whole = Number(totals[state.focus]);
  const blocks = whole ? [{ index: state.focus, x: 0, width, level: 0, count: 1 }] : [];
  for (const block of blocks) {
    if (!isBranch(block) || block.count > 1 || block.width < THINNEST || block.level + 1 === MOST_LEVELS) continue;
    let x = block.x, thin = null;
    for (const index of children[block.index]) {
      const size = (Number(totals[index]) / whole) * width;
      if (!size) continue;
      if (thin && size < THINNEST && thin.width < THINNEST) {
        thin.width += size;
        thin.count++;
      } else {
        blocks.push({ index, x, width: size, level: block.level + 1, count: 1 });
        thin = size < THINNEST ? blocks.at(-1) : null;
      }
      x += size;
    }
    const rest = (Number(state.metric.own[block.index]) / whole) * width;
    if (rest >= 1) blocks.push({ index: block.index, own: true, x, width: rest, level: block.level + 1, count: 1 });
  }
  return blocks;
}

// The start or the end of a name, whichever tells the module from its siblings. Nothing, if neither does.
function cutName(index, fits) {
  const name = shortName(index), siblings = children[modules.parent[index]] ?? [];
  const start = (text, length) => `${text.slice(0, length)}…`, end = (text, length) => `…${text.slice(-length)}`;
  for (const cut of /\d$/.test(name) ? [end, start] : [start, end]) {
    let length = Math.min(name.length - 1, LONGEST_CUT);
    while (length >= SHORTEST_CUT && !fits(cut(name, length))) length--;
    const readsAlike = (other) => other !== index && cut(shortName(other), length) === cut(name, length);
    if (length >= SHORTEST_CUT && !siblings.some(readsAlike)) return cut(name, length);
  }
  return "";
}

function caption(pen, block) {
  const { unit } = state.metric, room = block.width - 12;
  const name = block.own ? "(own)" : shortName(block.index), amount = amountOf(state.metric, block);
  const part = share(amount, wholeOf(state.metric));
  const label = /^\d+$/.test(name) ? `${name} ${modules.kind[block.index]}` : name; // a bare index says little
  const wordings = [`${label}  ·  ${brief(amount, unit)}  ·  ${part}`, `${label}  ·  ${part}`, label, name];
  const fits = (text) => pen.measureText(text).width <= room;
  return wordings.find(fits) ?? (block.own ? "" : cutName(block.index, fits));
}

function drawIcicle() {
  const canvas = $("icicle"), blocks = layOut(canvas.clientWidth + 1), metric = state.metric;
  const { pen, colour } = surface(canvas, LEVEL * ((blocks.at(-1)?.level ?? 0) + 1));
  for (const block of blocks) {
    const y = block.level * LEVEL, inner = isBranch(block);
    pen.fillStyle = colour(categoryOf(block.index, block.own));
    pen.globalAlpha = inner ? 0.42 : 1;
    pen.beginPath();
    pen.roundRect(block.x, y, Math.max(block.width - 1, block.width / 2), LEVEL - 2, block.width > 12 ? 4 : 1);
    pen.fill();
    pen.globalAlpha = 1;
    pen.fillStyle = colour(inner ? "ink" : "on-block");
    if (block.width > 20) pen.fillText(caption(pen, block), block.x + 6, y + LEVEL / 2 - 0.5);
  }
  if (!blocks.length) {
    pen.fillStyle = colour("dim");
    const word = wordOf(metric, { index: state.focus }) ?? "none";
    pen.fillText(`${metric.label} of ${fullName(state.focus)}: ${word}`, 0, LEVEL / 2);
  }
  const find = (x, y) => {
    const found = blocks.find((b) => b.level === Math.floor(y / LEVEL) && b.x <= x && x < b.x + b.width);
    canvas.style.cursor = found ? "pointer" : "";
    return found;
  };
  explain(canvas, find, (block) => {
    const { index, count } = block, amount = amountOf(metric, block);
    return [
      titleOf(block),
      modules.kind[index] + (modules.shape[index] && ` → ${modules.shape[index]}`),
      `${metric.label}: ${exact(amount, metric.unit)} (${share(amount, wholeOf(metric))})`,
      count > 1 && `and ${count - 1} more after it, too thin to draw`,
    ];
  });
  canvas.onclick = (event) => {
    const block = find(event.offsetX, event.offsetY);
    if (block) zoom(block.level ? block.index : Math.max(0, modules.parent[block.index]));
  };
  const step = (index) => element("button", { onclick: () => zoom(index) }, shortName(index));
  $("trail").replaceChildren(...lineage(state.focus).map(step));
  const drawn = new Set(blocks.map((block) => categoryOf(block.index, block.own)));
  const keys = data.categories.filter((name) => drawn.has(name)).map((name) => span("", dot(name), name));
  $("legend").replaceChildren(keys.length ? "Most FLOPs in" : "", ...keys);
}

function zoom(index) {
  choose({ focus: index });
  reveal(index);
}

views.push(drawIcicle);
