// The controls that all views share, and the first drawing.
for (const metric of data.metrics) {
  const button = element("button", { onclick: () => choose({ metric }) }, metric.label);
  $("metrics").append(button);
  views.push(() => button.setAttribute("aria-pressed", metric === state.metric));
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  $("theme").textContent = dark ? "Light" : "Dark";
  $("theme").onclick = () => setTheme(!dark);
  redraw();
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.onchange = () => setTheme(prefersDark.matches);
setTheme(prefersDark.matches);

// Also fires when a scroll bar comes or goes, which the window's resize event does not.
let drawnWidth = $("icicle").clientWidth;
new ResizeObserver(() => {
  if (drawnWidth === $("icicle").clientWidth) return;
  drawnWidth = $("icicle").clientWidth;
  requestAnimationFrame(redraw);
}).observe(document.body);
addEventListener("scroll", hideTip);
