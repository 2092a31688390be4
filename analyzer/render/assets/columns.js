// The table's columns. For a line, each gives its `text`, the `value` that it sorts by, and maybe a richer `content`.
const DEEPEST_INDENT = 12, ON_REQUEST = ["activations", "bytes"];
const narrow = matchMedia("screen and (max-width: 600px)");
const unknownIn = new Map();
for (const [index, operator, calls] of data.unknown) {
  unknownIn.set(index, [...(unknownIn.get(index) ?? []), `${operator} x${calls}`]);
}

const sortable = (amount) => (typeof amount === "string" ? BigInt(amount) : amount);
const figure = (amount, unit) => ($("exact").checked ? exact : brief)(amount, unit);
const textColumn = (key, label, text) => ({ key, label, text, value: text, faint: () => true });

function twist({ index, own }) {
  if (own || !children[index].length) return span("twist");
  const button = element("button", { className: "twist", id: `twist-${index}`, onclick: () => toggle(index) });
  button.setAttribute("aria-expanded", table.open.has(index));
  button.setAttribute("aria-label", `Children of ${fullName(index)}`);
  return button;
}

function badges(index) {
  const badge = (kind, text, title = "") => element("span", { className: `badge ${kind}`, title }, text);
  const owners = modules.tiedTo[index], operators = unknownIn.get(index);
  return [
    modules.uncalled[index] && badge("faint", "uncalled"),
    owners && badge("faint", "tied weights", `Counted in ${owners.join(", ")}`),
    operators && badge("unknown", "unknown operator", operators.join(", ")),
  ].filter(Boolean);
}

function nameContent(line) {
  const { index, own, depth = 0, flat } = line;
  const name = element("div", { className: "name", style: `--depth: ${Math.min(depth, DEEPEST_INDENT)}` });
  if (!flat) name.append(twist(line));
  if (own && !flat) {
    name.append(span("label faint", "(own)"));
    return name;
  }
  const properties = { className: "label", id: `label-${index}`, title: fullName(index) };
  const label = element("button", properties, ...breakable(flat ? titleOf(line) : shortName(index)));
  label.onclick = () => choose({ focus: index });
  name.append(dot(categoryOf(index, own)), span("", label, ...badges(index)));
  return name;
}

function amountColumn(metric) {
  const amount = (line) => amountOf(metric, line);
  return {
    key: metric.key,
    label: metric.label,
    metric,
    numeric: true,
    text: (line) => wordOf(metric, line) ?? figure(amount(line), metric.unit),
    value: (line) => sortable(amount(line)),
    faint: (line) => !Number(amount(line)),
    tip: (line) => wordOf(metric, line) ?? exact(amount(line), metric.unit),
  };
}

function shareColumn(metric) {
  const amount = (line) => amountOf(metric, line), whole = wholeOf(metric);
  const text = (line) => (wordOf(metric, line) ? "" : share(amount(line), whole));
  const bar = (line) => track(Number(amount(line)) / Number(whole), categoryOf(line.index, line.own));
  const content = (line) => span("share", bar(line), span("number", text(line)));
  return { key: "share", label: "Share", numeric: true, text, content, value: (line) => sortable(amount(line)) };
}

function boundColumn() {
  const { bounds, ownBounds } = data.profile ?? data.predicted;
  const all = ({ index, own }) => (own ? ownBounds : bounds)[index];
  const largest = (line) => all(line).split(",")[0];
  return { ...textColumn("bound", data.profile ? "Bound" : "Predicted bound", largest), tip: all };
}

function outputColumns() {
  const shape = ({ index, own }) => (own ? "" : modules.shape[index]);
  const value = (line) => (shape(line) ? sortable(modules.outputBytes[line.index]) : 0);
  const text = (line) => shape(line) && figure(value(line), "bytes");
  const tip = (line) => shape(line) && exact(value(line), "bytes");
  const size = { key: "output", label: "Output", numeric: true, text, value, tip };
  return [textColumn("shape", "Output shape", shape), size];
}

// The phases stand right after the metric that they add up to: the chosen one, or the convention if that has none.
function metricColumns() {
  const split = state.metric.phases?.length ? state.metric : metricOf(data.convention);
  const shown = data.metrics.filter((metric) => metric === state.metric || !ON_REQUEST.includes(metric.key));
  return shown.flatMap((metric) => [
    amountColumn(metric),
    ...(metric.key === "time" ? [boundColumn()] : []),
    ...(metric === split ? metric.phases.map(amountColumn) : []),
  ]);
}

// A phone may have room for only one column beside the names, and gives it to the chosen metric.
function chooseColumns() {
  const name = { key: "name", label: "Module", text: titleOf, value: titleOf, content: nameContent };
  const type = textColumn("type", "Type", ({ index, own, flat }) => (own && !flat ? "" : modules.kind[index]));
  const shares = shareColumn(state.metric), amounts = metricColumns();
  if (!narrow.matches || table.printing) return [name, type, shares, ...amounts, ...outputColumns()];
  const before = amounts.splice(0, amounts.findIndex(({ metric }) => metric === state.metric));
  const [chosen, ...after] = amounts;
  return [name, chosen, shares, ...after, ...before, type, ...outputColumns()];
}
