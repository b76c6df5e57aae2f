// Drafts: what a person has changed in a posted form is kept in the tab's session storage, until
// the server accepts the form or the person signs out.
//
// A draft is put back only for the same person and form, and only while the form's hidden inputs
// (its checkpoint, first approval and so on) and the changed controls' own values are as they were.
// Any other draft is shown beside the form. Forms need no mark-up for this, but may have:
//
//   data-draft          on a form, its name, if its address says too much or too little
//   data-draft-keeps    on a button, a pattern of the names that it does not use, which stay a draft
//   data-draft-version  on a form, and `data-draft-follows`: the version whose remainder it takes
//   data-draft-pin      on a hidden input, which then goes with the draft instead of limiting it
//   data-no-draft       on a control that is never kept

(() => {
  const { person, reloadAddress } = document.body.dataset;
  if (!person) return;

  const PREFIX = "timetravel-draft ";
  const SIGNED_OUT = "timetravel-signed-out";
  const ACCEPTED = "timetravel_accepted";
  const LIFETIME_MS = 24 * 3600 * 1000;
  const MASK = "**********";
  // A confirmation counts only for what was on the screen when it was given.
  const CONFIRMATION = /(^|\.)(confirm(_\w+)?|discard|repeat|unmasked|in_store)$|^discard\./;
  const SECRET_WORD = "passw|secret|token(?!s)|api.?key|private.?key|authorization|credential";
  const SECRET_NAME = new RegExp(`${SECRET_WORD}|headers|^(address|key)$`, "i");
  const SECRET_TEXT = new RegExp(
    `://[^\\s/@]*:[^\\s]*@|(${SECRET_WORD})\\w*["']?\\s*[:=]|\\bBearer\\s+\\S|\\b(tt_|sk-)[\\w-]{8}|/sign-in/\\S{20}`,
    "i",
  );

  // By form: its key, its basis, the changed controls, and the notice that is shown for them.
  const states = new WeakMap();
  const forms = () => [...document.querySelectorAll("form[method=post]")];

  // Storage

  function stored() {
    try {
      const keys = Object.keys(sessionStorage).filter((key) => key.startsWith(PREFIX));
      return new Map(keys.map((key) => [key, JSON.parse(sessionStorage.getItem(key))]));
    } catch {
      return new Map();
    }
  }

  // Whether it worked. Storage can be full, or turned off.
  function store(key, draft) {
    try {
      if (draft?.entries.some((entry) => !entry.secret && !entry.pin)) {
        sessionStorage.setItem(key, JSON.stringify(draft));
      } else sessionStorage.removeItem(key);
      return true;
    } catch {
      return false;
    }
  }

  const acceptedMark = () => document.cookie.match(`${ACCEPTED}=(\\w+)`)?.[1];
  const forgetMark = () => (document.cookie = `${ACCEPTED}=; path=/; max-age=0`);

  // Ends the drafts that were accepted, are old, are another person's or predate a sign-out.
  function sweep() {
    const [mark, drafts] = [acceptedMark(), stored()];
    if (!drafts.size) return;
    const since = Math.max(Number(localStorage.getItem(SIGNED_OUT)), Date.now() - LIFETIME_MS);
    for (const [key, draft] of drafts) {
      if (draft.person !== person || draft.at <= since) store(key, null);
      else if (mark && draft.sent === mark) {
        const entries = draft.entries.filter(({ name }) => draft.keeps && name.match(draft.keeps));
        store(key, { ...draft, entries, sent: null, remainder: true });
      }
    }
  }

  // Reading a form

  // Of what the page showed, a draft holds only such digests.
  function digest(text) {
    let [low, high] = [0x811c9dc5, 0x9e3779b9];
    for (let at = 0; at < text.length; at++) {
      low = Math.imul(low ^ text.charCodeAt(at), 0x01000193);
      high = Math.imul(high ^ text.charCodeAt(at), 0x85ebca6b) ^ (low >>> 15);
    }
    return `${text.length}.${low >>> 0}.${high >>> 0}`;
  }

  function keyOf(form) {
    if (form.dataset.draft) return PREFIX + form.dataset.draft;
    const url = new URL(form.getAttribute("action") ?? "", location.href);
    url.searchParams.delete("sent");
    const button = form.querySelector("button[name]")?.value ?? "";
    return `${PREFIX}${url.pathname}?${url.searchParams} ${form.getAttribute("id") ?? button}`;
  }

  const isPin = (control) => control.hasAttribute("data-draft-pin");
  const isRow = (control) => control.type === "hidden" && control.name.startsWith("row.");
  const inAddedRow = (control) => control.closest('.item:has(> [name^="row."])');

  function basisOf(form) {
    const hidden = [...form.elements].filter(
      (control) =>
        control.type === "hidden" && control.name !== "csrfmiddlewaretoken" && !isPin(control) && !inAddedRow(control),
    );
    return digest(JSON.stringify(hidden.map(({ name, value }) => [name, value])));
  }

  // The controls that a draft may hold, by an ID. Radio buttons of one name count as one.
  function controlsOf(form) {
    const found = new Map();
    for (const control of form.elements) {
      const { name, type } = control;
      if (!name || !control.matches("input, textarea, select") || control.readOnly) continue;
      if (["password", "file"].includes(type) || control.closest("[data-no-draft], .pick")) continue;
      if (type === "hidden" && !isPin(control) && !isRow(control)) continue;
      if (CONFIRMATION.test(name) && (type === "checkbox" || name === "confirm")) continue;
      const id = type === "checkbox" ? `${name}=${control.value}` : name;
      found.set(id, [...(found.get(id) ?? []), control]);
    }
    return found;
  }

  const isTicked = (group) => ["radio", "checkbox"].includes(group[0].type);
  const valueOf = (group) => (isTicked(group) ? (group.find((box) => box.checked)?.value ?? "") : group[0].value);

  // The value that the server sent.
  function defaultOf(group) {
    const [control] = group;
    if (isTicked(group)) return group.find((box) => box.defaultChecked)?.value ?? "";
    if (control.type === "hidden") return "";
    if (control.options) {
      return ([...control.options].find((option) => option.defaultSelected) ?? control.options[0])?.value ?? "";
    }
    return control.defaultValue.replace(/\r\n?|\n/g, control.type === "textarea" ? "\n" : "");
  }

  const wordsOf = (element) => element?.innerText?.trim().split("\n")[0] ?? "";

  function describe(group) {
    const [control] = group;
    const ticked = group.find((box) => box.checked);
    const label = control.type === "radio" ? control.closest("fieldset")?.querySelector("legend") : control.labels?.[0];
    const chosen = control.type === "radio" ? wordsOf(ticked?.labels[0]) : control.selectedOptions?.[0]?.text;
    return {
      label: (control.getAttribute("aria-label") || wordsOf(label) || control.name).slice(0, 80),
      shown: control.type === "checkbox" ? (ticked ? "ticked" : "not ticked") : chosen,
    };
  }

  function isSecret(group) {
    if (isTicked(group) || group[0].options || group[0].type === "hidden") return false;
    const [{ name, value, defaultValue }] = group;
    return SECRET_NAME.test(name) || SECRET_TEXT.test(value) || defaultValue.includes(MASK);
  }

  function save(form, more = {}) {
    const state = states.get(form);
    if (!state) return;
    // On the page that refused a form, the values from the server are the draft's own.
    const earlier = new Map(state.entries.map((entry) => [entry.id, entry.was]));
    const entries = [];
    for (const [id, group] of controlsOf(form)) {
      const [{ name, type }] = group;
      const [value, was] = [valueOf(group), earlier.get(id) ?? digest(defaultOf(group))];
      if (digest(value) === was) continue;
      if (type === "hidden") entries.push({ id, name, was, value, pin: isPin(group[0]), row: isRow(group[0]) });
      else if (isSecret(group)) entries.push({ id, name, was, label: describe(group).label, secret: true });
      else entries.push({ id, name, was, value, ...describe(group) });
    }
    state.entries = entries.some((entry) => !entry.pin) ? entries : [];
    if (!state.entries.length && !state.aside) say(form, null);
    // With the masks off, anything that is typed may be copied from behind them.
    state.private = state.entries.length > 0 && (state.private || Boolean(byId("revealed")));
    const draft = { person, at: Date.now(), basis: state.basis, version: form.dataset.draftVersion, entries };
    state.unsaved = !store(state.key, state.private ? null : { ...draft, ...more }) || state.private;
  }

  // Putting a draft back

  function put(group, value) {
    if (isTicked(group)) for (const box of group) box.checked = box.value === value;
    else group[0].value = value;
    if (group[0].type === "hidden") return;
    unfold(group[0]);
    group[0].dispatchEvent(new CustomEvent("input", { bubbles: true, detail: "restored" }));
  }

  function unfold(element) {
    for (let fold = element; (fold = fold.parentElement.closest("details")); ) fold.open = true;
  }

  function addRowNamed(form, name) {
    const number = name.match(/\d+$/)[0];
    for (const blank of form.querySelectorAll("template[data-token]")) {
      const pattern = blank.content.querySelector('[name^="row."]').name;
      if (pattern.replace(blank.dataset.token, number) === name) return addRow(blank, Number(number));
    }
  }

  function fits(form, draft, missing) {
    const follows = draft.remainder && draft.version && draft.version === form.dataset.draftFollows;
    if (draft.basis !== states.get(form).basis && !follows) return false;
    const controls = controlsOf(form);
    const rows = missing.filter((entry) => entry.row).map(({ name }) => name.slice("row.".length));
    return missing.every(({ id, name, value, was, pin }) => {
      const group = controls.get(id);
      if (!group) return rows.some((row) => name.includes(row));
      const choices = group[0].options ?? (group[0].type === "radio" && group);
      if (choices && ![...choices].some((choice) => choice.value === value && !choice.disabled)) return false;
      return pin || (!group[0].disabled && digest(defaultOf(group)) === was);
    });
  }

  // A form that `answersPost` has come back from the server with the person's input in it.
  function adopt(form, draft, answersPost) {
    const state = { key: keyOf(form), basis: basisOf(form), entries: [] };
    states.set(form, state);
    let controls = controlsOf(form);
    if (!draft) return;
    const differs = ({ id, value }) => !controls.has(id) || valueOf(controls.get(id)) !== value;
    const missing = draft.entries.filter((entry) => !entry.secret && differs(entry));
    const lost = draft.entries.filter((entry) => entry.secret);
    if (missing.every((entry) => entry.pin) && !answersPost) return store(state.key, null);
    if (missing.length && !fits(form, draft, missing)) {
      state.aside = true;
      const words = "This changed after you typed the draft below, so the draft was not put back.";
      return say(form, notice(form, words, missing, () => (store(state.key, null), say(form, null))));
    }
    for (const { name } of missing.filter((entry) => entry.row)) addRowNamed(form, name);
    controls = controlsOf(form);
    for (const { id, value } of missing) if (controls.has(id)) put(controls.get(id), value);
    state.entries = draft.entries;
    if (!missing.length && !draft.remainder) state.basis = draft.basis;
    save(form);
    const gaps = lost.filter(({ id, was }) => !controls.has(id) || digest(valueOf(controls.get(id))) === was);
    const again = gaps.length ? ` Secrets are not kept, so enter again: ${gaps.map((e) => e.label).join(", ")}.` : "";
    const first = draft.entries.find((entry) => entry.label && controls.has(entry.id));
    const discard = () => {
      states.delete(form);
      store(state.key, null);
      location.reload();
    };
    const words = `This is your draft, which has not been sent.${again}`;
    say(form, notice(form, words, [], discard), first && controls.get(first.id)[0]);
  }

  // The notice

  const make = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };

  function notice(form, words, entries, discard) {
    const typed = entries.filter((entry) => entry.label && !entry.secret);
    const rows = typed.flatMap(({ label, shown, value }) => [
      make("dt", {}, label),
      make("dd", { className: "prose" }, shown ?? value),
    ]);
    return make(
      "div",
      { id: `draft-${digest(keyOf(form))}`, className: typed.length ? "draft aside" : "draft", role: "status" },
      make("span", {}, words),
      discard ? make("button", { type: "button", className: "small", onclick: discard }, "Discard the draft") : "",
      typed.length ? make("dl", { className: "record" }, ...rows) : "",
    );
  }

  // Shows a form's notice above the part that holds `control`, or takes it away.
  function say(form, element, control) {
    const state = states.get(form);
    state.notice?.remove();
    Object.assign(state, { notice: element, control });
    if (!element) return;
    const part = control && [...form.children].find((child) => child.contains(control));
    if (part) part.before(element);
    else if (control?.isConnected) (control.closest("label") ?? control).before(element);
    else if (form.hidden) form.before(element);
    else form.prepend(element);
  }

  function adoptAll(answersPost) {
    const drafts = stored();
    for (const form of forms()) {
      const state = states.get(form);
      // The browser would restore these by position, whatever the page shows by then.
      for (const group of controlsOf(form).values()) for (const control of group) control.autocomplete = "off";
      if (state?.key !== keyOf(form)) adopt(form, drafts.get(keyOf(form)), answersPost);
      else if (!state.entries.length) state.basis = basisOf(form);
      if (state?.notice && !state.notice.isConnected) say(form, state.notice, state.control);
    }
  }

  // Events

  document.addEventListener("DOMContentLoaded", () => {
    sweep();
    adoptAll(Boolean(reloadAddress));
    document.dispatchEvent(new Event("drafts-restored"));
  });
  document.addEventListener("htmx:after:swap", ({ detail }) => adoptAll(detail.ctx.request.method === "POST"));
  document.addEventListener("input", ({ target, detail }) => detail !== "restored" && save(target.form));

  let leaving = false;
  document.addEventListener("submit", ({ target: form, submitter }) => {
    const token = form.elements.csrfmiddlewaretoken;
    if (!token) return;
    leaving = !form.hasAttribute("hx-post");
    forgetMark();
    if (form.hasAttribute("data-signs-out")) {
      for (const key of stored().keys()) store(key, null);
      return localStorage.setItem(SIGNED_OUT, Date.now());
    }
    const [state, keeps] = [states.get(form), submitter?.dataset.draftKeeps];
    if (!state) return;
    save(form, { sent: token.value.slice(0, 16), keeps });
    // The server then need not refuse the form for holding input that this button does not use.
    const tell = ({ formData }) => formData.set("keeps_draft", "1");
    if (keeps && !state.unsaved) form.addEventListener("formdata", tell, { once: true });
  });

  // A form that htmx sent is still on the page. What is left in it is its draft.
  document.addEventListener("htmx:finally:request", ({ detail: { ctx } }) => {
    if (ctx.sourceEvent?.type === "submit" && !ctx.hx?.redirect) save(ctx.sourceEvent.target);
  });

  addEventListener("storage", ({ key }) => {
    if (key !== SIGNED_OUT) return;
    for (const form of forms()) states.delete(form);
    sweep();
    location.reload();
  });

  addEventListener("beforeunload", (event) => {
    const unsaved = (state) => state?.unsaved && state.entries.length;
    if (!leaving && forms().some((form) => unsaved(states.get(form)))) event.preventDefault();
  });

  // What the page showed was removed. The draft can be copied until the page is left.
  document.addEventListener("gone", () => {
    for (const form of forms()) {
      const state = states.get(form);
      if (!state?.entries.length) continue;
      store(state.key, null);
      byId("gone").after(notice(form, "You had typed this, and it was not sent.", state.entries));
    }
  });

  // A live update leaves all the controls of a form with a draft alone, also the hidden ones. So the
  // server is told what the person saw, and refuses the form if that has been overtaken.
  htmx.registerExtension("drafts", {
    htmx_before_morph_node(node, { newNode }) {
      if (states.get(node)?.entries.length && states.get(node).key !== keyOf(newNode)) {
        say(node, null);
        states.delete(node);
        node.reset();
      }
      const drafted = node.matches("input, textarea, select") && states.get(node.form)?.entries.length;
      return !(drafted && node.name === newNode.name && node.name !== "csrfmiddlewaretoken");
    },
  });
})();
