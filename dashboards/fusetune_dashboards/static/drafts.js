// Keeps what was typed into a form until it is saved or cancelled: through a reload, a conflict or a sign-in.
(() => {
  const PREFIX = `fusetune-draft${document.body.dataset.root} `;
  const forms = (within) => within.querySelectorAll("form[data-api]:not(dialog *)");
  const fields = (form) => [...form.elements].filter(({ name, type }) => name && !["password", "hidden"].includes(type));

  // One dialog serves many subjects. Any other form's body is what was reviewed, which its text should outlast.
  const key = (form) => PREFIX + form.dataset.api + (form.closest("dialog") ? (form.dataset.body ?? "") : "");

  function restore(form) {
    const draft = JSON.parse(sessionStorage.getItem(key(form))) ?? {};
    fields(form).forEach((field) => Object.hasOwn(draft, field.name) && (field.value = draft[field.name]));
  }

  document.addEventListener("input", ({ target: { form } }) => {
    if (!form?.dataset.api || !fields(form).length) return;
    const draft = Object.fromEntries(fields(form).map(({ name, value }) => [name, value]));
    sessionStorage.setItem(key(form), JSON.stringify(draft));
  });
  document.addEventListener("opened", ({ target }) => restore(target));
  document.addEventListener("settled", ({ target }) => sessionStorage.removeItem(key(target)));
  document.addEventListener("replaced", ({ target }) => forms(target).forEach(restore));

  // `data-forgets` stands where a form would, when what that form was for has been done.
  document.querySelectorAll("[data-forgets]").forEach(({ dataset }) => sessionStorage.removeItem(PREFIX + dataset.forgets));
  forms(document).forEach(restore);
})();
