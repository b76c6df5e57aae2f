// The thread page: moving between steps, following a live thread, and the step of a new note.

document.addEventListener("keydown", (event) => {
  // The keys move the slider, so that presses made while a step is loading all count.
  const play = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const modified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
  const slider = byId("position");
  if (slider && play && !modified && !event.target.closest("input, textarea, select, pre")) {
    slider.stepUp(play);
    slider.dispatchEvent(new Event("input", { bubbles: true }));
  }
  // Within the timeline, the arrow keys choose the step above or below.
  const step = event.target.closest(".step");
  const move = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (step && move) {
    const steps = [...document.querySelectorAll(".step")];
    const neighbour = steps[steps.indexOf(step) + move];
    event.preventDefault();
    neighbour?.focus();
    neighbour?.click();
  }
});

// Scrolls the timeline alone, and only when the selection has changed.
let revealed = null;
function revealStep() {
  const step = document.querySelector('.step[aria-current="step"]');
  if (!step || step.parentElement.id === revealed) return;
  revealed = step.parentElement.id;
  const list = byId("steps");
  const [inner, outer] = [step.getBoundingClientRect(), list.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    list.scrollTop += inner.top - outer.top - outer.height / 2;
  }
}
revealStep();

// Where the slider was put, until the page has caught up with it or something else is chosen.
let wanted = null;
document.addEventListener("input", ({ target }) => {
  wanted = target.id === "position" ? target.value : null;
});
document.addEventListener("click", ({ target }) => {
  if (target.id !== "position") wanted = null;
});
document.addEventListener("htmx:after:swap", () => {
  revealStep();
  const slider = byId("position");
  if (!slider) return;
  if (wanted === slider.defaultValue) wanted = null;
  slider.value = wanted ?? slider.defaultValue;
});

// On a phone the panel is below the timeline, where a change would go unseen.
let showsPanel = false;
document.addEventListener("click", ({ target, isTrusted }) => {
  const [panel, timeline] = ["step", "timeline"].map((id) => byId(id)?.getBoundingClientRect());
  const below = panel?.top >= timeline?.bottom && panel.top > innerHeight / 4;
  const finding = target.closest("#findings a") && panel.top > innerHeight / 2;
  showsPanel = isTrusted && Boolean(finding || (below && target.closest(".step")));
});
document.addEventListener("htmx:after:swap", ({ detail: { ctx } }) => {
  if (ctx.sourceEvent?.type !== "click") return;
  if (showsPanel) byId("step").scrollIntoView();
  showsPanel = false;
});

// Keys change a closed list at each press. So with them, "Jump to…" waits for Enter.
let byKey = false;
for (const type of ["keydown", "keypress"]) {
  document.addEventListener(type, (event) => {
    const { target, key } = event;
    if (target.id !== "jump-to") return;
    byKey = true;
    setTimeout(() => (byKey = false));
    if (key !== "Enter" || !target.value) return;
    event.preventDefault();
    target.form.requestSubmit();
  });
}
document.addEventListener("change", (event) => byKey && event.target.id === "jump-to" && event.stopPropagation(), true);
document.addEventListener("htmx:after:swap", ({ detail: { ctx } }) => {
  // Enter can be pressed again, for the node's next run. A pointer has to choose again.
  if (!["submit", "every"].includes(ctx.sourceEvent?.type) && byId("jump-to")) byId("jump-to").value = "";
});

// A page that follows the thread stays at its step once the person is busy with that step.
let unfolded = false;
document.addEventListener("click", ({ target }) => (unfolded ||= Boolean(target.closest("#step summary"))));
function isBusy() {
  const [row, list] = [document.querySelector(".step[aria-current]"), byId("steps")];
  return (
    unfolded ||
    (!getSelection().isCollapsed && byId("explorer").contains(getSelection().anchorNode)) ||
    document.activeElement.matches("#note-text, #step > .padded *") ||
    document.querySelector(".chat")?.scrollTop < -20 ||
    row?.getBoundingClientRect().top > list.getBoundingClientRect().bottom
  );
}
document.addEventListener("htmx:before:swap", (event) => {
  const { ctx, tasks } = event.detail;
  const poll = byId("poll");
  if (ctx.sourceElement !== poll) {
    if (ctx.target?.id === "thread") unfolded = false;
    return;
  }
  const [here, next] = [poll, tasks[0]?.fragment.querySelector("#poll")].map((it) => it?.dataset.followsFrom);
  if (!here || !next || here === next || !isBusy()) return;
  event.preventDefault();
  poll.setAttribute("hx-get", location.pathname + here);
  delete poll.dataset.followsFrom;
  history.replaceState(history.state, "", here);
});

// A note belongs to the step at which it was begun. If another is selected, both are offered.
function placeNote() {
  const [begun, selected] = [byId("note-on-step"), byId("note-on-selected")];
  if (!begun) return;
  const { text, step, step_name: name } = begun.form.elements;
  if (!text.value || !step.value) [step.value, name.value] = [selected.dataset.step, selected.dataset.name];
  selected.hidden = step.value === selected.dataset.step;
  begun.textContent = selected.hidden ? "Add to this step" : `Add to ${name.value}, where you began it`;
}
for (const type of ["drafts-restored", "htmx:after:swap"]) document.addEventListener(type, placeNote);
document.addEventListener("input", ({ target, detail }) => target.id === "note-text" && !detail && placeNote(), true);
