// Copying a thread's ID, and keeping the list of threads up to date without moving it.

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button.copy");
  if (!button) return;
  // Browsers offer the clipboard only over HTTPS and on this machine, so the old way stands by.
  const copied = await navigator.clipboard?.writeText(button.value).then(() => true, () => false);
  if (!copied) {
    const field = Object.assign(document.createElement("textarea"), { value: button.value });
    field.className = "hidden";
    button.after(field);
    field.select();
    const worked = document.execCommand("copy");
    field.remove();
    button.focus();
    if (!worked) return;
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
});

if (document.getElementById("refresh")) {
  const results = () => document.getElementById("results");
  let asked = false;
  // Whether rows that move would move under a pointer, a finger, the focus or a selection.
  const inUse = () =>
    results().matches(":hover, :focus-within") ||
    results().getBoundingClientRect().top < 0 ||
    (!getSelection().isCollapsed && results().contains(getSelection().anchorNode));

  document.addEventListener("htmx:before:request", (event) => {
    if (event.detail.ctx.sourceElement.id === "refresh" && document.hidden) event.preventDefault();
  });
  document.addEventListener("htmx:before:swap", (event) => {
    const { sourceElement, response } = event.detail.ctx;
    if (sourceElement.id !== "refresh") return;
    const moves = response.headers.get("Timetravel-Order") !== results().dataset.order;
    if (moves && !asked && results().dataset.order && inUse()) {
      event.preventDefault();
      document.getElementById("newer").hidden = false;
    }
    asked = false;
  });
  document.addEventListener("click", ({ target }) => {
    if (target.id !== "newer") return;
    asked = target.hidden = true;
    scrollTo(0, 0);
    htmx.trigger("#refresh", "refresh");
  });
}
