// Draws each `.plot` from the JSON beside it. Figures name their colours as CSS variables, so they follow the theme.
(() => {
  const TAP_PX = 12; // the furthest that a finger may slip
  const TOUCH = matchMedia("(pointer: coarse)").matches;
  const CONFIG = {
    responsive: true,
    displayModeBar: TOUCH ? false : "hover", // with no hover it would always cover the legend
    displaylogo: false,
    showSendToCloud: false,
    typesetMath: false,
    modeBarButtons: [["toImage", "resetScale2d"]],
  };

  // Plotly takes the end of any touch for a click. The browser cancels the pointer of one that scrolls.
  let swiped = false;
  let start;
  addEventListener("pointerdown", (event) => ([swiped, start] = [false, event]), true);
  addEventListener("pointercancel", () => (swiped = true), true);
  addEventListener("pointerup", ({ x, y }) => (swiped ||= Math.hypot(x - start?.x, y - start?.y) > TAP_PX), true);

  function colour(variable) {
    const probe = document.body.appendChild(document.createElement("span"));
    probe.style.color = variable;
    const resolved = getComputedStyle(probe).color;
    probe.remove();
    return resolved;
  }

  async function draw(plot) {
    const colours = {};
    const themed = (key, value) =>
      /color$/.test(key) && /^var\(--[\w-]+\)$/.test(value) ? (colours[value] ??= colour(value)) : value;
    const { data, layout } = JSON.parse(plot.nextElementSibling.textContent, themed);
    layout.font.family = getComputedStyle(plot).fontFamily;
    plot.style.height = `${layout.height}px`;
    delete layout.height;
    if (TOUCH) layout.dragmode = false; // a drag must scroll the page
    const first = !plot.data;
    await Plotly.react(plot, data, layout, CONFIG);
    if (first) {
      const link = (event) => event.points[0]?.customdata;
      plot.on("plotly_click", (event) => link(event) && !swiped && location.assign(link(event)));
      plot.on("plotly_hover", (event) => plot.classList.toggle("over-link", Boolean(link(event))));
      plot.on("plotly_unhover", () => plot.classList.remove("over-link"));
    }
    plot.dataset.drawn = "";
  }

  // A plot in a closed <details> has no width yet, and is drawn when that opens.
  const drawAll = (within) => within.querySelectorAll(".plot:not(details:not([open]) *)").forEach(draw);
  document.addEventListener("toggle", (event) => drawAll(event.target), true);
  const reveal = () => document.getElementById(location.hash.slice(1))?.closest("details")?.setAttribute("open", "");
  addEventListener("hashchange", reveal);
  reveal();
  document.addEventListener("themechange", () => drawAll(document));
  document.addEventListener("replaced", (event) => drawAll(event.target));
  drawAll(document);
})();
