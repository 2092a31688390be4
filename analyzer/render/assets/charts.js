// The splits by category and operator, memory over the step, a profile's times, and the roofline.
const TOP_OPERATORS = 5, TOP_LAYERS = 12, LEAST_OPTIMIZER_SHARE = 0.08;

function drawBars(id, items, whole, unit) {
  const longest = Math.max(...items.map((item) => Number(item.amount)));
  const bar = ({ name, amount, category, bound, remark = "" }) =>
    element(
      "div",
      { title: `${name}: ${exact(amount, unit)}${remark}` },
      span("", ...breakable(name)),
      track(Number(amount) / longest, category),
      span("number", brief(amount, unit)),
      span("number faint", share(amount, whole)),
      bound === undefined ? "" : span("faint", bound ?? ""),
    );
  $(id).replaceChildren(...(items.length ? items.map(bar) : [span("faint", "None")]));
}

function drawSplits() {
  // Time, parameters and saved bytes belong to modules, not to operators.
  const entries = data.entries, metric = state.metric.key in entries ? state.metric : metricOf("flops");
  const last = lastWithin(state.focus);
  const split = (field, names) => {
    const sums = new Map();
    entries[metric.key].forEach((amount, at) => {
      if (!amount || entries.module[at] < state.focus || entries.module[at] > last) return;
      const name = names[entries[field][at]], category = data.categories[entries.category[at]];
      if (!sums.has(name)) sums.set(name, { name, amount: 0n, category });
      sums.get(name).amount += BigInt(amount);
    });
    return [...sums.values()].sort((a, b) => compare(b.amount, a.amount));
  };
  const whole = metric.totals[state.focus];
  $("split-of").textContent = `${metric.label} of ${fullName(state.focus)}`;
  drawBars("categories", split("category", data.categories), whole, metric.unit);
  drawBars("operators", split("operator", data.operators).slice(0, TOP_OPERATORS), whole, metric.unit);
}

function stroke(pen, colour, points, width = 1) {
  pen.strokeStyle = colour;
  pen.lineWidth = width;
  pen.lineJoin = "round";
  pen.beginPath();
  for (const [x, y] of points) pen.lineTo(x, y);
  pen.stroke();
}

function write(pen, colour, text, x, y, align) {
  pen.fillStyle = colour;
  pen.textAlign = align;
  pen.fillText(text, x, y);
}

function disc(pen, colour, x, y, radius) {
  pen.fillStyle = colour;
  pen.beginPath();
  pen.arc(x, y, radius, 0, 2 * Math.PI);
  pen.fill();
}

// Gives each moment its `start` and `end` on the axis. An optimizer's step has few moments, and may hold the peak, so
// it gets enough of the axis to be seen.
function spread(moments, left, length) {
  const steps = moments.filter(({ phase }) => phase === "optimizer").length;
  const part = steps && Math.max(steps / moments.length, LEAST_OPTIMIZER_SHARE);
  for (const moment of moments) {
    moment.start = left;
    moment.end = left += length * (moment.phase === "optimizer" ? part / steps : (1 - part) / (moments.length - steps));
  }
}

function drawPhaseKey(pen, colour, phases, left, width, y) {
  const lengths = phases.map((phase) => pen.measureText(phase).width + 24);
  let x = Math.max(0, Math.min(left, width - lengths.reduce((a, b) => a + b)));
  phases.forEach((phase, at) => {
    disc(pen, colour(phase), x + 4, y, 4);
    write(pen, colour("dim"), phase, x + 13, y, "left");
    x += lengths[at];
  });
}

function drawMemory() {
  const { pen, width, height, colour } = surface($("memory"), 196);
  const moments = data.timeline.moments.map(([bytes, index, phase]) => ({ bytes, index, phase, level: Number(bytes) }));
  if (!moments.length) return;
  const peak = moments.reduce((a, b) => (b.level > a.level ? b : a));
  const left = 62, top = 22, bottom = height - 24;
  spread(moments, left, width - left - 6);
  const y = (level) => bottom - (level / (peak.level || 1)) * (bottom - top);
  const tick = 2 ** Math.max(0, Math.ceil(Math.log2(peak.level / 5)));
  for (let level = 0; level <= peak.level; level += tick) {
    stroke(pen, colour("line"), [[left, y(level)], [width, y(level)]]);
    write(pen, colour("dim"), brief(level, "bytes"), left - 8, y(level), "right");
  }
  let run = [];
  moments.forEach((moment, at) => {
    const { start, end } = moment, next = moments[at + 1];
    run.push([start, y(moment.level)], [end, y(moment.level)]);
    if (next?.phase === moment.phase) return;
    stroke(pen, colour(moment.phase), run, 1.5);
    pen.lineTo(end, bottom);
    pen.lineTo(run[0][0], bottom);
    pen.fillStyle = colour(moment.phase);
    pen.globalAlpha = 0.18;
    pen.fill();
    pen.globalAlpha = 1;
    run = [[end, y(moment.level)]];
  });
  const peakX = (peak.start + peak.end) / 2;
  disc(pen, colour("ink"), peakX, y(peak.level), 3);
  const label = `${data.timeline.predicted ? "predicted " : ""}peak ${brief(peak.bytes, "bytes")}, ${peak.phase}`;
  const half = pen.measureText(label).width / 2;
  write(pen, colour("ink"), label, Math.min(Math.max(peakX, left + half), width - half), 9, "center");
  drawPhaseKey(pen, colour, [...new Set(moments.map((moment) => moment.phase))], left, width, height - 9);
  explain($("memory"), (x) => moments.find(({ start, end }) => start <= x && x < end), ({ bytes, index, phase }) => [
    fullName(index),
    `${brief(bytes, "bytes")} ${data.timeline.predicted ? "predicted" : "alive"} (${exact(bytes, "bytes")})`,
    phase,
  ]);
}

function drawSlowest() {
  const slowest = [...data.profile.layers].sort((a, b) => b.ms - a.ms).slice(0, TOP_LAYERS);
  const items = slowest.map(({ module, ms, spread, bound }) => ({
    name: titleOf({ index: module, own: children[module].length }),
    amount: ms,
    category: categoryOf(module, true),
    bound,
    remark: spread ? `, interquartile range ${brief(spread, "ms")}` : "",
  }));
  drawBars("slowest", items, wholeOf(metricOf("time")), "ms");
}

function drawRoofline() {
  const { pen, width, height, colour } = surface($("roofline"), 290);
  const source = data.profile ?? data.predicted, predicted = data.predicted ? "predicted " : "";
  const { peak, bandwidth } = source, ridge = peak / bandwidth;
  const layers = source.layers.filter((layer) => layer.rate && layer.intensity);
  const decades = (values) => [
    Math.floor(Math.log10(values.reduce((a, b) => Math.min(a, b)))),
    Math.ceil(Math.log10(values.reduce((a, b) => Math.max(a, b)))),
  ];
  const [x0, x1] = decades([ridge / 3, ridge * 3, ...layers.map((layer) => layer.intensity)]);
  const [y0, y1] = decades([bandwidth * 10 ** x0, peak * 1.2, ...layers.map((layer) => layer.rate)]);
  const left = 46, right = width - 16, top = 26, bottom = height - 38;
  const x = (value) => left + ((Math.log10(value) - x0) / (x1 - x0)) * (right - left);
  const y = (value) => bottom - ((Math.log10(value) - y0) / (y1 - y0)) * (bottom - top);
  const label = (power) => (power < 0 ? fixed(10 ** power, -power) : brief(10 ** power, "count").replace(".000", ""));
  for (let power = x0; power <= x1; power++) {
    stroke(pen, colour("line"), [[x(10 ** power), top], [x(10 ** power), bottom]]);
    write(pen, colour("dim"), label(power), x(10 ** power), bottom + 12, "center");
  }
  for (let power = y0; power <= y1; power++) {
    stroke(pen, colour("line"), [[left, y(10 ** power)], [right, y(10 ** power)]]);
    write(pen, colour("dim"), label(power), left - 8, y(10 ** power), "right");
  }
  write(pen, colour("dim"), `${predicted}FLOP/s`, 0, 7, "left");
  write(pen, colour("dim"), "FLOPs per byte; a disc's area is its time", (left + right) / 2, height - 8, "center");
  stroke(pen, colour("ink"), [[left, y(bandwidth * 10 ** x0)], [x(ridge), y(peak)], [right, y(peak)]], 1.5);
  layers.sort((a, b) => b.ms - a.ms);
  const points = layers.map((layer) => ({ ...layer, x: x(layer.intensity), y: y(layer.rate) }));
  pen.globalAlpha = 0.8;
  for (const point of points) {
    const radius = Math.max(2.5, 9 * Math.sqrt(point.ms / layers[0].ms));
    disc(pen, colour(categoryOf(point.module, true)), point.x, point.y, radius);
  }
  const nearest = (atX, atY) => {
    let best = null, reach = 12;
    for (const point of points) {
      const distance = Math.hypot(point.x - atX, point.y - atY);
      if (distance < reach) [best, reach] = [point, distance];
    }
    return best;
  };
  explain($("roofline"), nearest, (point) => [
    fullName(point.module),
    `${modules.kind[point.module]}, ${predicted}${brief(point.ms, "ms")}`,
    `${brief(point.rate, "count")} FLOP/s at ${trimmed(point.intensity.toPrecision(3))} FLOPs per byte`,
    `${point.bound}-bound, at ${(100 * point.roofShare).toFixed(1)}% of the roof`,
  ]);
}

views.push(drawSplits, drawMemory);
if (data.profile) views.push(drawSlowest, drawRoofline);
