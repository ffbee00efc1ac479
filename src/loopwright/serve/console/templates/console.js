// Every page works without this script. It keeps a page up to date, shows a refusal beside its
// form, and adds keys. It inserts only what the server's templates have drawn.
"use strict";

const parse = text => new DOMParser().parseFromString(text, "text/html");
const UNREACHABLE = "The console cannot be reached.";

function refusalIn(text) {
  const shown = parse(text).getElementById("refusal");
  if (shown) return shown.textContent;
  try {
    return JSON.parse(text).message || UNREACHABLE;
  } catch {
    return UNREACHABLE;
  }
}

function say(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

// Redrawing. Nodes are changed in place, so that focus, selection, scrolling, open folds and
// whatever has been typed all stay. A node matches the next of its kind with the same `data-key`.

const keyOf = node => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function redraw(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (node.matches("[data-own], textarea, select") || node.isEqualNode(fresh)) return;
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  redrawChildren(node, fresh);
}

function redrawChildren(parent, fresh) {
  const unused = new Map();
  for (const child of parent.childNodes) {
    if (!unused.has(keyOf(child))) unused.set(keyOf(child), []);
    unused.get(keyOf(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map(child => [unused.get(keyOf(child))?.shift(), child]);
  const gone = new Set();
  for (const child of [...unused.values()].flat()) {
    if (child.matches?.("[data-stays]")) gone.add(child);
    else child.remove();
  }
  gone.forEach(child => child.classList.add("gone"));

  // Moving an element would take the focus from it, so text and new elements go round the old.
  let next = parent.firstChild;
  for (const [old, child] of pairs) {
    const staysPut = old?.nodeType === Node.ELEMENT_NODE;
    while (next && next !== old && (gone.has(next) || (staysPut && next.nodeType === Node.TEXT_NODE))) {
      next = next.nextSibling;
    }
    if (old && old === next) next = next.nextSibling;
    else parent.insertBefore(old ?? child, next);
    if (old) redraw(old, child);
  }
}

async function keepUpToDate() {
  let shown = "";
  let took = 0;
  for (;;) {
    const seconds = Number(document.querySelector("[data-refresh]")?.dataset.refresh);
    if (!seconds) return;
    // A page that is slow to draw is asked for less often.
    await new Promise(wake => setTimeout(wake, Math.max(seconds * 1000, took * 3)));
    if (document.hidden) continue;
    const offline = document.getElementById("offline");
    const began = performance.now();
    try {
      const response = await fetch(location.href);
      const text = await response.text();
      if (!response.ok && !document.getElementById("refusal")) {
        say(offline, `${refusalIn(text)} This page may be out of date.`);
      } else if (response.ok) {
        say(offline, "");
        if (text !== shown) {
          const page = parse(text);
          if (!page.getElementById("content")) return location.reload(); // to sign in again
          document.title = page.title;
          redrawChildren(document.body, page.body);
          shown = text;
        }
      }
    } catch {
      say(offline, `${UNREACHABLE} This page may be out of date.`);
    }
    took = Math.min(performance.now() - began, 5000);
  }
}

// Forms.

const sending = new WeakSet();

document.addEventListener("submit", async event => {
  const form = event.target;
  if (form.method !== "post") return;
  event.preventDefault();
  if (sending.has(form)) return; // a double click must not start two runs
  sending.add(form);
  const problem = form.querySelector(".problem");
  const body = new URLSearchParams(new FormData(form, event.submitter));
  try {
    const response = await fetch(form.action, { method: "POST", body });
    if (response.redirected) return location.assign(response.url);
    say(problem, refusalIn(await response.text()));
  } catch {
    say(problem, `${UNREACHABLE} Look whether this was done before you try again.`);
  }
  sending.delete(form);
});

// A page that the Back button restores has already sent its form once.
addEventListener("pageshow", () => [...document.forms].forEach(form => sending.delete(form)));

document.addEventListener("change", event => {
  if (event.target.matches("form[method=get] select:not([name=a], [name=b])")) {
    event.target.form.requestSubmit();
  }
});

// Keys.

function step(by) {
  const all = [...document.querySelectorAll("[data-stop], .request > summary, summary.row")];
  const stops = all.filter(each => each.checkVisibility());
  const at = stops.findLastIndex(each => each.contains(document.activeElement));
  stops[Math.max(0, Math.min(at + by, stops.length - 1))]?.focus();
}

document.addEventListener("keydown", event => {
  const { key, target } = event;
  if (key === "Escape") {
    document.querySelectorAll(".menu[open]").forEach(menu => (menu.open = false));
    if (target.matches("input, textarea")) target.blur();
  } else if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.matches("textarea")) {
    target.form.requestSubmit(target.form.querySelector("button"));
  } else if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, textarea, select")) {
    return;
  } else if (key === "j" || key === "k") {
    step(key === "j" ? 1 : -1);
  } else {
    const found = document.querySelector(`[data-shortcut="${CSS.escape(key)}"]`);
    if (!found) return;
    event.preventDefault();
    if (found.matches("a")) found.click();
    else found.focus();
  }
});

keepUpToDate();
