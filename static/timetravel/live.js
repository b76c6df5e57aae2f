// Pages that update themselves: a poll disturbs nobody, and says when it fails.

(() => {
  const isPoll = (ctx) => ctx.sourceEvent?.type === "every";
  let polling = false;
  let focused = null;

  document.addEventListener("htmx:before:swap", ({ detail: { ctx, tasks } }) => {
    polling = isPoll(ctx);
    focused = polling ? document.activeElement : null;
    if (!polling) return;
    // htmx would move the focus there after each update.
    for (const { fragment } of tasks) {
      for (const control of fragment.querySelectorAll("[autofocus]:not([popover] *)")) control.autofocus = false;
    }
  });
  document.addEventListener("htmx:after:swap", ({ detail: { ctx } }) => {
    if (!isPoll(ctx) || !focused?.isConnected || focused === document.body) return;
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  });

  htmx.registerExtension("live", {
    htmx_before_morph_node(node) {
      if (!polling) return true;
      if (node.popover && node.matches(":popover-open")) return false;
      // A text that is rewritten loses its selection, and "3 minutes ago" keeps being rewritten.
      const selection = getSelection();
      return !(node.matches("time") && !selection.isCollapsed && selection.containsNode(node, true));
    },
    // What a person has opened stays open, and what they have closed stays closed.
    htmx_before_morph_attr: (node, { attrName }) => !(polling && attrName === "open"),
  });

  document.addEventListener("htmx:error", ({ detail }) => {
    if (detail.error?.name !== "AbortError") byId("offline").hidden = false;
  });
  document.addEventListener("signed-out", () => (byId("signed-out").hidden = false));
  document.addEventListener("htmx:before:response", ({ detail: { ctx } }) => {
    byId("offline").hidden = byId("signed-out").hidden = true;
    if (ctx.request.method !== "GET" || ![403, 404].includes(ctx.response.status)) return;
    if (!isPoll(ctx) && ctx.push === "true") return location.assign(ctx.request.action);
    if (!isPoll(ctx) || !byId("gone").hidden) return;
    // Nothing of an erased thread stays on the screen, and nothing that can no longer work.
    const parts = [...byId("main").children].filter((part) => !part.matches("#gone, #offline, #signed-out"));
    byId("gone").hidden = false;
    document.dispatchEvent(new Event("gone"));
    for (const part of parts) part.remove();
    document.title = "Gone · timetravel";
  });
})();
