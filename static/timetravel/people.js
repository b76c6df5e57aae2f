// Small conveniences for the People and Tokens pages, which work without them.

document.addEventListener("click", async ({ target }) => {
  const field = document.getElementById(target.dataset.copy);
  if (!field) return;
  field.select();
  // Browsers offer the clipboard only over HTTPS and on this machine.
  const copied = await navigator.clipboard?.writeText(field.value).then(() => true, () => false);
  target.textContent = copied ? "Copied" : "Press Ctrl+C";
});

// A token is for all sources or for some, so choosing one kind clears the other.
document.querySelector(".ticks")?.addEventListener("input", ({ target, currentTarget }) => {
  for (const other of currentTarget.querySelectorAll("input")) {
    if ((other.name === "everywhere") === (target.name === "everywhere")) continue;
    if (other.type === "checkbox") other.checked = false;
    else other.value = "";
  }
});
