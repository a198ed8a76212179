// Filters go to the URL. Writes go to the JSON API, from forms such as <form data-api="POST /api/v1/pins">.
(() => {
  const { root } = document.body.dataset;
  const FOCUS = `fusetune-focus${root}`; // servers under other prefixes share the origin's storage
  const NOTE = `fusetune-note${root}`;

  // Behind a proxy, only the browser knows the address that reaches the server.
  document.querySelectorAll("[data-origin]").forEach((element) => (element.textContent = location.origin));

  function applyFilters(form, changed) {
    const query = new URLSearchParams();
    const { resets } = changed.dataset;
    for (const field of form.elements) {
      const outdated = resets === "*" ? field.hasAttribute("data-scoped") : resets === field.name;
      if (field.name && field.value && !outdated) query.append(field.name, field.value);
    }
    sessionStorage.setItem(FOCUS, changed.name);
    location.assign(`${location.pathname}${query.size ? "?" : ""}${query}`);
  }

  // Arrow keys change a closed <select> at each press, so the page waits for the last one.
  let pending;
  let keyboard = false;
  document.addEventListener("keydown", (event) => (keyboard = event.key !== "Enter"));
  document.addEventListener("pointerdown", () => (keyboard = false));
  document.addEventListener("change", ({ target }) => {
    if (target.form?.id !== "filters") return;
    clearTimeout(pending);
    pending = setTimeout(() => applyFilters(target.form, target), keyboard ? 600 : 0);
  });
  document.getElementsByName(sessionStorage.getItem(FOCUS))[0]?.focus();
  sessionStorage.removeItem(FOCUS);
  addEventListener("pageshow", () => document.getElementById("filters")?.reset()); // after Back, match the URL

  document.addEventListener("click", ({ target }) => {
    target.closest("[data-closes]")?.closest("dialog").close();
    const opener = target.closest("[data-opens]");
    if (!opener) return;
    const dialog = document.getElementById(opener.dataset.opens);
    const form = dialog.querySelector("form");
    form.reset();
    form.dataset.body = opener.dataset.body;
    form.querySelector("[role=alert]").hidden = true;
    form.querySelector("[data-subject]").textContent = opener.dataset.subject;
    dialog.showModal();
  });

  async function send(form) {
    const [method, path] = form.dataset.api.split(" ");
    const filled = [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
    const body = { ...JSON.parse(form.dataset.body ?? "{}"), ...Object.fromEntries(filled) };
    let response;
    try {
      const headers = { "Content-Type": "application/json" };
      response = await fetch(root + path, { method, headers, body: method === "DELETE" ? undefined : JSON.stringify(body) });
    } catch {
      return "The server did not answer. Reload to see whether this was saved.";
    }
    if (response.ok) return go(form.dataset.then);
    if (response.status === 409 && form.dataset.conflict) return go(form.dataset.conflict, body.note);
    const { detail } = await response.json().catch(() => ({}));
    return typeof detail === "string" ? detail : `The server answered with status ${response.status}.`;
  }

  function go(url, note) {
    if (note) sessionStorage.setItem(NOTE, note);
    url ? location.assign(url) : location.reload();
  }
  const note = document.querySelector("[name=note]");
  if (note) note.value = sessionStorage.getItem(NOTE) ?? "";
  sessionStorage.removeItem(NOTE);

  document.addEventListener("submit", async (event) => {
    const form = event.target;
    if (!form.dataset.api) return;
    event.preventDefault();
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    const failure = await send(form);
    if (!failure) return;
    form.ariaBusy = null;
    const alert = form.querySelector("[role=alert]") ?? document.getElementById("failure");
    alert.textContent = failure;
    alert.hidden = false;
    alert.scrollIntoView({ block: "nearest" });
  });
})();
