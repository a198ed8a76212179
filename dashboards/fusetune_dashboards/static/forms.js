// Writes go to the JSON API, from forms such as <form data-api="POST /api/v1/pins">.
(() => {
  const { root } = document.body.dataset;
  const PATIENCE_S = 20;
  const UNSURE = "This may have been saved, or still may be. Reload to see.";
  const RETURN = `fusetune-return${root}`; // the dialog that was open when its user went to sign in
  const NOTICE = `fusetune-notice${root}`; // the warnings of a write, for the page that follows it

  const tell = (form, what) => form.dispatchEvent(new Event(what, { bubbles: true }));
  const identity = ({ dataset }) => JSON.stringify([location.pathname, dataset.opens, dataset.subject, dataset.body]);
  let opened;

  function say(element, ...parts) {
    element.replaceChildren(...parts);
    element.hidden = !element.textContent;
  }

  function open(opener) {
    const dialog = document.getElementById(opener.dataset.opens);
    const form = dialog.querySelector("form");
    if (!form.ariaBusy) {
      opened = identity(opener); // while the form is busy, it stays with the subject that it is sending
      form.reset();
      form.dataset.body = opener.dataset.body;
      form.dataset.api = opener.dataset.api ?? form.dataset.api;
      say(form.querySelector("[role=alert]"));
      say(form.querySelector("[data-subject]"), opener.dataset.subject);
      say(form.querySelector("[data-warning]"), opener.dataset.warning ?? "");
      tell(form, "opened");
    }
    dialog.showModal();
  }

  document.addEventListener("click", ({ target }) => {
    const [closer, opener] = [target.closest("[data-closes]"), target.closest("[data-opens]")];
    if (closer) tell(closer.form, "settled");
    closer?.closest("dialog").close();
    if (opener) open(opener);
  });

  function fail(form, ...parts) {
    const own = !form.closest("dialog:not([open])") && form.querySelector("[role=alert]");
    const alert = own || document.getElementById("failure");
    say(alert, ...parts);
    alert.scrollIntoView({ block: "nearest" });
  }

  function offerSignIn(form) {
    const link = document.createElement("a");
    link.href = `${root}/login?${new URLSearchParams({ next: location.pathname + location.search })}`;
    link.textContent = "Sign in";
    link.onclick = () => form.closest("dialog[open]") && sessionStorage.setItem(RETURN, opened);
    fail(form, "You are signed out, so this is not saved. ", link, " to go on. What you typed is kept.");
  }
  document.addEventListener("signedout", ({ target }) => offerSignIn(target.querySelector("form")));

  function setBusy(form, busy) {
    form.ariaBusy = busy ? "true" : null;
    form.querySelector(".busy")?.remove();
    if (!busy) return;
    const sign = Object.assign(document.createElement("span"), { className: "busy", role: "status" });
    form.append(sign);
    sign.textContent = "Waiting for the server…";
    [form.querySelector("[role=alert]"), document.getElementById("failure")].forEach((alert) => alert && say(alert));
  }

  async function request(form, signal) {
    const [method, path] = form.dataset.api.split(" ");
    const filled = [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
    const values = { ...JSON.parse(form.dataset.body ?? "{}"), ...Object.fromEntries(filled) };
    const body = method === "DELETE" ? undefined : JSON.stringify(values);
    const response = await fetch(root + path, { method, body, signal, headers: { "Content-Type": "application/json" } });
    return { status: response.status, ok: response.ok, answer: await response.json().catch(() => ({})) };
  }

  async function send(form) {
    const limit = new AbortController();
    const timer = setTimeout(() => limit.abort(), PATIENCE_S * 1000);
    const { ok, status, answer } = await request(form, limit.signal).catch(() => ({}));
    clearTimeout(timer);
    if (ok) {
      tell(form, "settled");
      sessionStorage.setItem(NOTICE, answer.warnings?.join(" ") ?? "");
      return form.dataset.then ? location.assign(form.dataset.then) : location.reload();
    }
    if (status === 409 && form.dataset.conflict) return location.replace(form.dataset.conflict);
    setBusy(form, false);
    if (!status) fail(form, `The server did not answer${limit.signal.aborted ? ` within ${PATIENCE_S} s` : ""}. ${UNSURE}`);
    else if (status === 401 && !form.querySelector("[type=password]")) offerSignIn(form);
    else if (typeof answer.detail === "string") fail(form, answer.detail);
    else fail(form, `The server answered with status ${status}.${status >= 500 ? ` ${UNSURE}` : ""}`); // from a proxy
  }

  document.addEventListener("submit", (event) => {
    const form = event.target;
    if (!form.dataset.api) return;
    event.preventDefault();
    if (form.ariaBusy) return;
    setBusy(form, true);
    send(form);
  });

  // A browser may bring a page Back as it was left: busy, and from before the write.
  addEventListener("pageshow", ({ persisted }) => persisted && document.querySelector(".busy") && location.reload());

  const notice = document.getElementById("notice");
  say(notice, sessionStorage.getItem(NOTICE) ?? "");
  sessionStorage.removeItem(NOTICE);
  const returning = [...document.querySelectorAll("[data-opens]")].find((each) => identity(each) === sessionStorage.getItem(RETURN));
  if (returning) {
    sessionStorage.removeItem(RETURN);
    open(returning);
  }
})();
