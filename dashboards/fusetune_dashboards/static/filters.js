// The menus of <form id="filters"> go to the URL, and what a page says only once is taken out of it.
(() => {
  const FOCUS = `fusetune-focus${document.body.dataset.root}`; // servers under other prefixes share the origin's storage

  // Behind a proxy, only the browser knows the address that reaches the server.
  document.querySelectorAll("[data-origin]").forEach((element) => (element.textContent = location.origin));

  // `data-once` names the parameters that asked for a message, so neither a reload nor Back shows it again.
  for (const message of document.querySelectorAll("[data-once]")) {
    const url = new URL(location);
    message.dataset.once.split(" ").forEach((name) => url.searchParams.delete(name));
    history.replaceState(null, "", url);
    addEventListener("pagehide", () => message.remove());
  }

  function apply(form, changed) {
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
    target.form.ariaBusy = "true"; // holds live updates, which would undo the change
    clearTimeout(pending);
    pending = setTimeout(() => apply(target.form, target), keyboard ? 600 : 0);
  });
  document.getElementsByName(sessionStorage.getItem(FOCUS))[0]?.focus();
  sessionStorage.removeItem(FOCUS);

  addEventListener("pageshow", () => {
    const form = document.getElementById("filters");
    form?.reset(); // after Back, match the URL
    form?.removeAttribute("aria-busy");
  });
})();
