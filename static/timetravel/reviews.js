// The review pages: their keys, and claiming a review once one starts on it.

(() => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const form = document.getElementById("decision");
  const inTextBox = (target) =>
    target.closest("textarea, select, input:not([type=radio], [type=checkbox])");

  // A key that is kept down or pressed twice must not also decide the review that opens next.
  setTimeout(() => form?.toggleAttribute("data-ready", true), 300);

  function submitAndMoveOn() {
    // The form starts from a first approval: unchanged it is the second, and otherwise a new first.
    const own = form.elements.approval && "[value=resume]";
    const button = document.querySelector(`.submit ${own || ".primary"}:enabled`);
    if (!button || !form.hasAttribute("data-ready")) return;
    if (form.elements.then) form.elements.then.value = "next";
    form.requestSubmit(button);
    if (form.elements.then) form.elements.then.value = "";
  }

  // The group that has the focus, unless it is answered and a later one is not.
  function choose(number) {
    const groups = all("#decision .choices");
    const open = groups.find((group) => !group.querySelector(":checked"));
    const focused = groups.find((group) => group.contains(document.activeElement));
    const radio = all("input", open ?? focused ?? groups[0] ?? form)[number - 1];
    if (radio?.type !== "radio") return;
    radio.focus();
    radio.click();
    const panel = radio.closest("fieldset").querySelector(`.for-${radio.dataset.kind}`);
    if (panel && radio.dataset.kind !== "reject") {
      (panel.matches("textarea") ? panel : panel.querySelector("textarea, select, [type=text]"))?.focus();
    }
  }

  function moveInQueue(step) {
    const links = all("#queue .whole");
    const at = links.findIndex((link) => link.closest("tr").contains(document.activeElement));
    links[at < 0 ? 0 : Math.max(0, Math.min(at + step, links.length - 1))]?.focus();
  }

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (document.querySelector("dialog[open]") || event.isComposing) return;
    if (key === "Enter" && (event.ctrlKey || event.metaKey) && form) {
      event.preventDefault();
      const team = target.closest("#team");
      if (team) team.requestSubmit(team.querySelector("[value=comment]"));
      else if (!event.repeat) submitAndMoveOn();
      return;
    }
    if (key === "Escape" && inTextBox(target)) return target.blur();
    if (inTextBox(target) || event.ctrlKey || event.metaKey || event.altKey) return;
    const bound = all("[data-key]").find((element) => element.dataset.key === key);
    if (bound) bound.click();
    else if (form && /^[1-9]$/.test(key)) choose(Number(key));
    else if (form && key === "r") form.elements.reason?.focus();
    else if (key === "j" || key === "k") moveInQueue(key === "j" ? 1 : -1);
    else if (key === "x") target.closest("tr")?.querySelector(".pick input")?.click();
    else return;
    event.preventDefault();
  });

  document.addEventListener("click", ({ target }) => {
    document.getElementById(target.closest("[data-opens]")?.dataset.opens)?.showModal();
  });

  let claimedAt = -Infinity;
  document.addEventListener("input", ({ target, detail }) => {
    if (!form || target.form !== form) return;
    if (!target.closest(".answer-form, .submit")) {
      document.body.dispatchEvent(new Event("edited"));
    }
    if (detail !== "restored" && performance.now() - claimedAt > 30_000) {
      claimedAt = performance.now();
      document.body.dispatchEvent(new Event("working"));
    }
  });

  document.addEventListener("commented", () => {
    document.querySelector("#team [name=text]").value = "";
  });

  // On a phone the lists are one row that scrolls, in which the current one may be out of sight.
  const current = document.querySelector(".lists [aria-current]");
  if (current) current.parentElement.scrollLeft = current.offsetLeft - innerWidth / 3;
})();
