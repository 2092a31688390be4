// An estimate's time in the module in view, by operator, by phase and by what bounds it.
const TOP_TIMED_OPERATORS = 6;

function drawPredictedSplits() {
  const { entries, operators, phases } = data.predicted, last = lastWithin(state.focus);
  const within = entries.module.flatMap((index, at) => (index >= state.focus && index <= last ? [at] : []));
  const bounds = Object.keys(entries.ms);
  const total = (places, among = bounds) =>
    places.reduce((sum, at) => among.reduce((part, bound) => part + entries.ms[bound][at], sum), 0);
  const timeOf = (field, value) => total(within.filter((at) => entries[field][at] === value));
  const whole = total(within);
  const draw = (id, items) => drawBars(id, items.filter(({ amount }) => amount), whole, "ms");

  const slowest = operators.map(({ name, category }, at) => ({ name, category, amount: timeOf("operator", at) }))
    .filter(({ amount }) => amount).sort((a, b) => b.amount - a.amount);
  if (slowest.length > TOP_TIMED_OPERATORS + 1) {
    const rest = slowest.splice(TOP_TIMED_OPERATORS);
    const amount = rest.reduce((sum, item) => sum + item.amount, 0);
    slowest.push({ name: `(${rest.length} others)`, category: "other", amount });
  }
  $("time-of").textContent = `in ${fullName(state.focus)}`;
  draw("time-operators", slowest);
  draw("time-phases", phases.map((name, at) => ({ name, category: name, amount: timeOf("phase", at) })));
  draw("time-bounds", bounds.map((name) => ({ name, category: "context", amount: total(within, [name]) })));
}

if (data.predicted) views.push(drawPredictedSplits, drawRoofline);
