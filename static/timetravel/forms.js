// What every posted form needs: an address to come back to, its error, and a current token.
// The server's side is in pages.py and submissions.py.

(() => {
  const forms = () => [...document.querySelectorAll("form[method=post]")];
  // A control named "action" hides the property of that name.
  const actionOf = (form) => new URL(form.getAttribute("action") ?? "", location.href);
  // The boxes that select a list's rows, which are no part of a draft.
  const picks = (form) => [...(form?.elements ?? [])].filter((control) => control.closest("td.pick"));
  const LAST_SENT = "timetravel-last-sent";
  const { person, reloadAddress } = document.body.dataset;

  // This page answers a POST. With its own address in the bar, a reload or Back sends nothing.
  if (reloadAddress) {
    for (const form of forms()) form.setAttribute("action", actionOf(form));
    const isKept = new URLSearchParams(location.search).has("sent"); // and so has an address already
    history.replaceState(history.state, "", isKept ? location.href : reloadAddress + location.hash);
  }

  // An error that the view left to `page` goes into the form that was sent.
  const refusal = document.getElementById("refusal");
  if (refusal) {
    const sameRoute = forms().filter((form) => decodeURI(actionOf(form).pathname) === refusal.dataset.action);
    const { button, picked = [] } = JSON.parse(sessionStorage.getItem(LAST_SENT)) ?? {};
    const pressed = (form) => [...form.elements].some((control) => control.value === button);
    const form = sameRoute.find(pressed) ?? sameRoute[0];
    for (const box of picks(form)) box.checked = picked.includes(box.value);
    if (form?.querySelector("button:not([hidden])") && !form.hidden) {
      form.prepend(refusal);
      for (let fold = form; (fold = fold.parentElement.closest("details")); ) fold.open = true;
      if (form.popover) form.showPopover();
      refusal.scrollIntoView({ block: "center" });
    }
    // A poll shows the page as it is without the error.
    const place = refusal.parentElement;
    document.addEventListener("htmx:after:swap", () => refusal.isConnected || place.prepend(refusal));
  }

  // The server acts once on a token with the same input. So a repeat carries the first one's token,
  // although a poll has renewed it, and the second click of a double click is not sent at all.
  const DOUBLE_CLICK_MS = 1500;
  let last = null;
  document.addEventListener(
    "submit",
    (event) => {
      const { target: form, submitter, timeStamp } = event;
      const token = form.elements.csrfmiddlewaretoken;
      if (!token) return;
      const data = [...new FormData(form, submitter)].filter(([name]) => name !== token.name);
      const values = data.map(([name, value]) => [name, value.name ?? value]);
      const input = JSON.stringify([submitter?.getAttribute("formaction"), values]);
      if (last?.form === form && last.input === input) {
        token.value = last.token;
        if (timeStamp - last.at > DOUBLE_CLICK_MS) return;
        event.preventDefault();
        return event.stopImmediatePropagation();
      }
      last = { form, input, token: token.value, at: timeStamp };
      try {
        const picked = picks(form).flatMap((box) => (box.checked ? [box.value] : []));
        sessionStorage.setItem(LAST_SENT, JSON.stringify({ button: submitter?.value, picked }));
      } catch {} // with no room for it, a refusal is still shown
    },
    true,
  );
  document.addEventListener("htmx:finally:request", ({ detail: { ctx } }) => {
    if (ctx.response && ctx.sourceEvent?.target === last?.form) last = null;
  });

  // Signing in again, in any tab, ends the tokens that this page came with.
  document.addEventListener("htmx:before:response", (event) => {
    const { headers } = event.detail.ctx.response;
    const token = headers.get("Timetravel-Token");
    if (!token) return;
    if (headers.get("Timetravel-Person") !== person) {
      event.preventDefault(); // what one person typed is never sent as another
      return location.reload();
    }
    if (!document.getElementById("signed-out").hidden) last = null;
    for (const input of document.getElementsByName("csrfmiddlewaretoken")) input.value = token;
  });
  document.addEventListener("not-sent", () => {
    const notice = document.getElementById("not-sent");
    notice.hidden = false;
    document.addEventListener("submit", () => (notice.hidden = true), { once: true });
  });

  // A page from the browser's memory may hold a form that was sent since, or a secret.
  addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
})();
