// The data, the reader's choices, and what all the views share. Names only ever go in as text nodes.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const modules = data.modules;
const children = modules.parent.map(() => []);
modules.parent.forEach((parent, index) => index && children[parent].push(index));

const metricOf = (key) => data.metrics.find((metric) => metric.key === key);
const state = { metric: metricOf(data.start), focus: 0 };
const views = [];
const redraw = () => views.forEach((view) => view());

function choose(change) {
  Object.assign(state, change);
  hideTip();
  redraw();
}

const fullName = (index) => (index ? modules.name[index] : modules.kind[0]);
const categoryOf = (index, own) => data.categories[(own ? modules.ownCategory : modules.category)[index]];

// A line of the table or a block of the icicle is a module, or with `own` the part that is in none of its children.
const amountOf = (metric, { index, own }) => (own ? metric.own : metric.totals)[index];
// What is said in place of a zero that would mislead, such as "left out". Mostly there is no such word.
const wordOf = (metric, { index, own }) => (own ? metric.ownWords : metric.words)?.[index];
const wholeOf = (metric) => metric.whole ?? metric.totals[0];
const titleOf = ({ index, own }) => fullName(index) + (own ? " (own)" : "");
const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);

function shortName(index) {
  const name = fullName(index), prefix = modules.name[modules.parent[index]] + ".";
  return index && name.startsWith(prefix) ? name.slice(prefix.length) : name;
}

// A module's descendants follow it without a gap, up to this one.
function lastWithin(index) {
  while (children[index].length) index = children[index].at(-1);
  return index;
}

function lineage(index) {
  const path = [];
  for (; index >= 0; index = modules.parent[index]) path.push(index);
  return path.reverse();
}

// An exact half goes to the even digit, as in Python, so that the page and the printed table agree.
function fixed(value, decimals) {
  const half = (value * 2 ** (decimals + 1)) % 2 === 1, down = Math.floor(value * 10 ** decimals);
  return (half && down % 2 === 0 ? down / 10 ** decimals : value).toFixed(decimals);
}

// An amount is a number, a BigInt, or a string of digits where a number would have been rounded.
function scaled(amount, base, units, decimals) {
  const at = (power) => fixed(Number(amount) / base ** power, power ? decimals : 0);
  let power = 0;
  while (power + 1 < units.length && Number(at(power)) >= base) power++;
  return [at(power), units[power]];
}

const trimmed = (digits) => String(Number(digits));

const milliseconds = (ms, decimals) => (ms > 0 && ms < 0.0005 ? "<0.001 ms" : `${fixed(ms, decimals)} ms`);

function brief(amount, unit) {
  if (unit === "ms") return milliseconds(amount, amount >= 100 ? 1 : 3);
  if (unit === "count") return scaled(amount, 1000, ["", "K", "M", "G", "T", "P", "E"], 3).join("");
  const [digits, suffix] = scaled(amount, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"], 1);
  return `${trimmed(digits)} ${suffix}`;
}

const grouped = new Intl.NumberFormat("en-US");
const exact = (amount, unit) =>
  unit === "ms" ? milliseconds(amount, 3) : grouped.format(BigInt(amount)) + (unit === "bytes" ? " B" : "");

function share(part, whole) {
  if (!Number(whole)) return "";
  if (!Number(part)) return "0%";
  if (String(part) === String(whole)) return "100%";
  const text = fixed((100 * Number(part)) / Number(whole), 1);
  return { "0.0": "<0.1%", "100.0": ">99.9%" }[text] ?? `${text}%`;
}

function element(tag, properties = {}, ...inside) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...inside);
  return made;
}

const span = (className, ...inside) => element("span", { className }, ...inside);
const dot = (category) => element("i", { className: "dot", style: `background: var(--${category})` });

// A long name is never cut. It wraps after a dot, or after an underscore if it has no dots.
function breakable(name) {
  const mark = name.includes(".") ? "." : "_";
  return name.split(mark).flatMap((part, at) => (at ? [mark, element("wbr"), part] : [part]));
}

function track(fraction, category) {
  const width = fraction > 0 ? `max(2px, ${100 * fraction}%)` : "0";
  return span("track", element("i", { style: `width: ${width}; background: var(--${category})` }));
}

// A cleared canvas that is sharp on any screen, and the theme's colours for it.
function surface(canvas, height) {
  const width = canvas.clientWidth, ratio = window.devicePixelRatio || 1, style = getComputedStyle(canvas);
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(width * ratio);
  canvas.height = Math.round(height * ratio);
  const pen = canvas.getContext("2d"), colours = {};
  pen.scale(ratio, ratio);
  pen.font = `12px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  return { pen, width, height, colour: (name) => (colours[name] ??= style.getPropertyValue(`--${name}`).trim()) };
}

function showTip(event, heading, ...lines) {
  const tip = $("tip");
  tip.replaceChildren(element("b", {}, heading), ...lines.filter(Boolean).map((line) => element("div", {}, line)));
  tip.hidden = false;
  tip.style.left = "0";
  const below = event.clientY + 16, fits = below + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${fits ? below : event.clientY - tip.offsetHeight - 10}px`;
}

function hideTip() {
  $("tip").hidden = true;
}

// `find` gives what lies at a point of the canvas, and `describe` the lines of its tooltip.
function explain(canvas, find, describe) {
  canvas.onmouseleave = hideTip;
  canvas.onmousemove = (event) => {
    const found = find(event.offsetX, event.offsetY);
    if (found) showTip(event, ...describe(found));
    else hideTip();
  };
}
