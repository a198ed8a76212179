// Keeps each `[data-live]` region current. A cheap marker is polled, and the page is fetched only when that moves.
(() => {
  const PERIOD_MS = 2000;
  const REFRESH_MS = 30000; // "running" and "5 minutes ago" age with no change in the database
  const FOCUSABLE = "a, button, select, summary, [tabindex]";
  const IN_USE = CSS.supports("selector(:open)") ? "dialog[open], select:open" : "dialog[open]";
  const status = document.getElementById("live");
  const sources = new Map([...document.querySelectorAll("[data-live]")].map((region) => [region.id, region.innerHTML]));
  let marker = document.body.dataset.marker;
  let refreshed = Date.now();

  // Drawn plots, open details, sideways scrolling and the keyboard's place all survive.
  function replace(region, fresh) {
    const find = (selector) => [...region.querySelectorAll(selector)];
    const focusable = () => find(FOCUSABLE).filter((element) => !element.closest(".plot"));
    const focus = focusable().indexOf(document.activeElement);
    const open = find("details[open][id]").map((details) => details.id);
    const offsets = find(".scroll").map((scroller) => scroller.scrollLeft);
    for (const plot of find(".plot")) {
      const place = fresh.querySelector(`#${plot.id}`);
      place ? place.replaceWith(plot) : window.Plotly?.purge(plot);
    }
    region.replaceChildren(...fresh.childNodes);
    open.forEach((id) => document.getElementById(id)?.setAttribute("open", ""));
    find(".scroll").forEach((scroller, i) => (scroller.scrollLeft = offsets[i] ?? 0));
    focusable()[focus]?.focus({ preventScroll: true });
    region.dispatchEvent(new Event("replaced", { bubbles: true }));
  }

  async function get(url) {
    const response = await fetch(url, { signal: AbortSignal.timeout(15000) });
    if (response.status === 401) location.reload(); // signed out
    if (!response.ok || response.redirected) throw new Error(response.statusText);
    return response.text();
  }

  async function update() {
    const { revision, release } = JSON.parse(await get(`${document.body.dataset.root}/api/v1/revision`));
    if (`${revision}/${release ?? 0}` === marker && Date.now() - refreshed < REFRESH_MS) return;
    const page = new DOMParser().parseFromString(await get(location.href), "text/html");
    const regions = [...page.querySelectorAll("[data-live]")];
    if (regions.map((region) => region.id).join() !== [...sources.keys()].join()) return location.reload();
    for (const fresh of regions) {
      if (sources.get(fresh.id) === fresh.innerHTML) continue;
      sources.set(fresh.id, fresh.innerHTML);
      replace(document.getElementById(fresh.id), fresh);
    }
    marker = page.body.dataset.marker;
    refreshed = Date.now();
  }

  function show(connected) {
    const text = connected ? "Live" : "Reconnecting";
    if (status.textContent !== text) status.textContent = text;
    status.classList.toggle("lost", !connected);
  }

  async function poll() {
    if (!document.hidden && !document.querySelector(IN_USE)) {
      await update().then(
        () => show(true),
        () => show(false),
      );
    }
    setTimeout(poll, PERIOD_MS);
  }

  if (sources.size) {
    show(true);
    setTimeout(poll, PERIOD_MS);
  }
})();
