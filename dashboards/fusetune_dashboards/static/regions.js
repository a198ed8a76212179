// Puts fresh regions into the page, and keeps the reader's place: scrolling, focus, open details and drawn plots.
(() => {
  const LANDMARKS = "a, button, select, input, summary, details, pre, h2, [tabindex], .wide, .plot, tr[data-key]";

  // What an element is about, and never where it stands: after an update, its place may be another config's.
  function subject(element) {
    const { dataset } = element;
    if (element.id || element.name) return element.id || element.name;
    if (dataset.opens) return [dataset.opens, dataset.api, dataset.body];
    if (element.form) return element.form.dataset.api;
    if (element.matches("tbody a")) return element.getAttribute("href");
    if (element.matches(".wide")) return element.querySelector(".plot")?.id;
    if (element.matches("a, h2")) return element.rel || element.textContent;
    return element.ariaLabel ?? element.closest("details[id]")?.id;
  }

  function landmarks() {
    const [found, repeats] = [new Map(), new Map()];
    for (const element of document.querySelectorAll(`[data-live] :is(${LANDMARKS}):not(.plot *)`)) {
      const within = [element.closest(".scroll")?.ariaLabel, element.closest("[data-key]")?.dataset.key];
      const name = JSON.stringify([element.tagName, ...within, subject(element)]);
      repeats.set(name, (repeats.get(name) ?? 0) + 1);
      found.set(name + repeats.get(name), element);
    }
    return found;
  }

  function state(element) {
    const { top, bottom } = element.getBoundingClientRect();
    const visible = bottom > Math.max(top, 0) && top < innerHeight && element.checkVisibility();
    return { element, top, visible, open: element.open, left: element.scrollLeft, down: element.scrollTop };
  }

  function swap(fresh) {
    const region = document.getElementById(fresh.id);
    for (const plot of region.querySelectorAll(".plot")) {
      const place = fresh.querySelector(`#${plot.id}`);
      place ? place.replaceWith(plot) : window.Plotly?.purge(plot);
    }
    region.replaceChildren(...fresh.childNodes);
    return region;
  }

  document.addEventListener("fresh", ({ detail: regions }) => {
    const [focused, scrolled] = [document.activeElement, scrollY];
    const before = [...landmarks()].map(([name, element]) => [name, state(element)]);
    const table = focused.closest(".scroll");
    const swapped = regions.map(swap);
    const after = landmarks();
    const pairs = before.filter(([name]) => after.has(name)).map(([name, was]) => [was, after.get(name)]);
    pairs.forEach(([was, element]) => was.open && (element.open = true));
    swapped.forEach((region) => region.dispatchEvent(new Event("replaced", { bubbles: true })));
    pairs.forEach(([{ left, down }, element]) => (left || down) && element.scrollTo(left, down));

    const heir = (old) => pairs.find(([was]) => was.element === old)?.[1];
    (focused.isConnected ? focused : (heir(focused) ?? heir(table)))?.focus({ preventScroll: true });

    // Most of what is on the screen stays still, so the page does not follow one row that moved far.
    const shifts = pairs.filter(([was]) => was.visible).map(([was, element]) => state(element).top - was.top);
    const shift = shifts.sort((a, b) => a - b)[(shifts.length - 1) >> 1];
    const target = scrolled && shift !== undefined ? scrollY + shift : scrolled;
    if (Math.abs(target - scrollY) >= 1) scrollTo(scrollX, target);
  });
})();
