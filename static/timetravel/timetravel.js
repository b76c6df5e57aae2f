// Small conveniences. Every page works without them.

const byId = (id) => document.getElementById(id);
const isTyping = (target) => target.closest("input, textarea, select");

document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !isTyping(event.target) && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    byId("search")?.select();
  }
});

document.addEventListener("input", ({ target }) => {
  const field = target.closest(".field");
  if (!field) return;
  if (target.hasAttribute("aria-invalid")) {
    for (const name of ["aria-invalid", "aria-describedby"]) target.removeAttribute(name);
    for (const stale of [byId("error"), field.querySelector(".field-error")]) stale?.remove();
  }
  const edited = (input) =>
    input.type === "checkbox" ? input.checked : input.value !== input.dataset.initial;
  const inputs = [...field.querySelectorAll("[data-initial], [type=checkbox]")];
  field.classList.toggle("touched", inputs.some(edited));
});

// A list in a form grows by a copy of its blank row.
function addRow(blank, number = Number(blank.dataset.next)) {
  blank.dataset.next = Math.max(blank.dataset.next, number + 1);
  blank.insertAdjacentHTML("beforebegin", blank.innerHTML.replaceAll(blank.dataset.token, number));
  return blank.previousElementSibling;
}
document.addEventListener("click", ({ target }) => {
  const blank = target.closest("[data-add]")?.parentElement.previousElementSibling;
  if (blank) addRow(blank).querySelector("textarea, select, [type=text], [type=radio]")?.focus();
});

// Which rows are selected is kept here, since a list that is polled is replaced.
if (document.querySelector(".list, #queue")) {
  const selected = new Set();
  const boxes = () => [...document.querySelectorAll("td.pick input")];
  const showSelection = () => {
    for (const box of boxes()) box.checked = selected.has(box.value);
    const count = boxes().filter((box) => box.checked).length;
    for (const button of document.querySelectorAll("[aria-describedby=selected]")) {
      button.disabled = !count;
    }
    if (byId("pick-all")) byId("pick-all").checked = count === boxes().length;
    const [status, text] = [byId("selected"), `${count || "None"} selected`];
    if (status && status.textContent !== text) status.textContent = text;
  };
  document.addEventListener("change", ({ target }) => {
    if (!target.closest(".pick")) return;
    for (const box of target.id === "pick-all" ? boxes() : [target]) {
      selected[target.checked ? "add" : "delete"](box.value);
    }
    showSelection();
  });
  document.addEventListener("htmx:after:swap", showSelection);
  // After Back, the browser has ticked the boxes again by now.
  addEventListener("pageshow", () => {
    for (const box of boxes()) if (box.checked) selected.add(box.value);
    showSelection();
  });
}

// On a page that only states a problem.
if (byId("back") && history.length > 1 && document.referrer.startsWith(`${location.origin}/`)) {
  byId("back").hidden = false;
  byId("back").addEventListener("click", () => history.back());
}

// fetch() cannot report how much of a body was sent, so the upload uses XMLHttpRequest.
byId("upload")?.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const [bar, button] = [form.querySelector("progress"), form.querySelector("button")];
  const say = (text, kind) => {
    const notice = Object.assign(document.createElement("p"), { textContent: text });
    notice.className = `notice ${kind}`;
    byId("upload-result").replaceChildren(notice);
    bar.hidden = kind === "error";
    button.disabled = kind !== "error";
  };
  const size = [...form.elements.files.files].reduce((sum, file) => sum + file.size, 0);
  if (size > Number(form.dataset.limit)) {
    return say("That is over the limit. Copy it to the server and attach it by its path.", "error");
  }
  const request = new XMLHttpRequest();
  request.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / total);
  request.upload.onload = () => {
    bar.removeAttribute("value");
    say("Uploaded. Reading its checkpoints…", "");
  };
  request.onloadend = () => {
    const next = request.getResponseHeader("HX-Redirect");
    if (next) return location.assign(next);
    const reason = request.response?.querySelector("#upload-result p, main .empty p")?.textContent;
    say(reason ?? "The upload did not get through. Reload the page and try again.", "error");
  };
  request.open("POST", form.action);
  request.responseType = "document";
  request.setRequestHeader("HX-Request", "true");
  say("Uploading…", "");
  request.send(new FormData(form));
});
