// Keeps each `[data-live]` region current. A cheap marker is polled, and the page is fetched only when that moves.
(() => {
  const PERIOD_MS = 2000;
  const REFRESH_MS = 30000; // "running" and "5 minutes ago" age with no change in the database
  const IN_USE = `dialog[open], [aria-busy]${CSS.supports("selector(:open)") ? ", select:open" : ""}`;
  const status = document.getElementById("live");
  const sources = new Map([...document.querySelectorAll("[data-live]")].map((region) => [region.id, region.innerHTML]));
  let marker = document.body.dataset.marker;
  let refreshed = Date.now();

  // The page with every menu as it was shown. The server's own choice of kernel, side or axis moves as results arrive.
  function shown() {
    const url = new URL(location);
    for (const option of document.querySelectorAll("select[form=filters] option[selected]")) {
      if (option.value) url.searchParams.set(option.parentElement.name, option.value);
    }
    return url;
  }

  const get = (url) => fetch(url, { signal: AbortSignal.timeout(15000) });

  function signedOut() {
    const dialog = document.querySelector("dialog[open]");
    if (!dialog) location.reload(); // which leads to the sign-in page
    else if (status.textContent !== "Signed out") dialog.dispatchEvent(new Event("signedout", { bubbles: true }));
    return "Signed out";
  }

  // Returns the status to show.
  async function update() {
    const probe = await get(`${document.body.dataset.root}/api/v1/revision`);
    if (probe.status === 401) return signedOut();
    if (!probe.ok) return "Reconnecting";
    const { revision, release } = await probe.json();
    const current = `${revision}/${release ?? 0}` === marker;
    if (current && Date.now() - refreshed < REFRESH_MS) return "Live";
    const held = () => document.querySelector(IN_USE) && (current ? "Live" : "Paused");
    if (held()) return held();

    const response = await get(shown());
    if (response.redirected || response.status >= 500) return "Reconnecting";
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (held()) return held();
    const regions = [...page.querySelectorAll("[data-live]")];
    if (regions.map((region) => region.id).join() !== [...sources.keys()].join()) {
      // An error means that what was shown is gone, as it may be after a run is retracted.
      response.ok && shown().href !== location.href ? location.replace(shown()) : location.reload();
      return "Paused";
    }
    const changed = regions.filter((fresh) => sources.get(fresh.id) !== fresh.innerHTML);
    changed.forEach((fresh) => sources.set(fresh.id, fresh.innerHTML));
    if (changed.length) document.dispatchEvent(new CustomEvent("fresh", { detail: changed }));
    marker = page.body.dataset.marker;
    refreshed = Date.now();
    return "Live";
  }

  function show(text) {
    if (status.textContent !== text) status.textContent = text;
    status.className = { Live: "", Paused: "paused" }[text] ?? "lost";
  }

  async function poll() {
    if (!document.hidden) show(await update().catch(() => "Reconnecting"));
    setTimeout(poll, PERIOD_MS);
  }

  if (sources.size) {
    show("Live");
    setTimeout(poll, PERIOD_MS);
  }
})();
