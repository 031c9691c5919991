"use strict";
// The behaviour of both pages. It only moves elements and sets textContent, so a name is never read as HTML.

const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const count = (number) => number.toLocaleString("en");
const percent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
const folded = (text) => text.normalize("NFC").toLowerCase();

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A list shows its first few items, until it is searched or "Show all" is pressed.
function setUpList(panel) {
  const list = panel.querySelector(".items");
  const search = panel.querySelector("input[type=search]");
  const more = panel.querySelector(".more button");
  let limit = Number(panel.dataset.first);

  function show() {
    const wanted = folded(search.value.trim());
    const matches = (item) => all(".name", item).some((name) => folded(name.textContent).includes(wanted));
    let found = 0;
    for (const item of list.children) {
      const isFound = !wanted || matches(item);
      found += isFound;
      item.hidden = !isFound || found > limit;
    }
    let status = found > limit ? `${count(limit)} of ${count(found)} are shown.` : "";
    if (!found) status = "Nothing matches.";
    panel.querySelector(".more [role=status]").textContent = status;
    more.hidden = found <= limit;
  }

  search.addEventListener("input", show);
  more.addEventListener("click", () => {
    const hidden = [...list.children].filter((item) => item.hidden);
    limit = Infinity;
    show();
    // The button has gone, so the keyboard goes on from the first new item.
    hidden.find((item) => !item.hidden).querySelector("button, input")?.focus({ preventScroll: true });
  });
  for (const button of all("thead button", panel)) {
    button.addEventListener("click", () => {
      sortBy(button.parentElement, list);
      show();
    });
  }
  show();
}

function sortBy(heading, body) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");

  const asNumber = (text) => parseFloat(text.replaceAll(",", "")) || 0;
  const compare = heading.classList.contains("number")
    ? (first, second) => asNumber(first) - asNumber(second)
    : new Intl.Collator("en", { numeric: true }).compare;
  const rows = [...body.rows].map((row) => [row.cells[heading.cellIndex].textContent.trim(), row]);
  rows.sort(([first], [second]) => sign * compare(first, second));
  for (const [, row] of rows) body.append(row);
}

function setUpTabs(tabs) {
  for (const chosen of tabs.children) {
    chosen.addEventListener("click", () => {
      for (const tab of tabs.children) {
        tab.setAttribute("aria-pressed", tab === chosen);
        document.getElementById(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
      }
    });
  }
}

// Each picture is in the page once, in its set's template. A gallery shows copies.
function cardsOf(inside, numbers) {
  const store = inside.closest("article").querySelector("template").content;
  return numbers.map((number) => {
    const card = store.getElementById(`p${number}`).cloneNode(true);
    card.removeAttribute("id");
    return card;
  });
}

function setUpGalleries(dialog) {
  document.querySelector("main").addEventListener("click", (event) => {
    const opener = event.target.closest("[data-gallery]") ?? event.target.closest(".items tr")?.querySelector("[data-gallery]");
    if (!opener) return;
    const [title, summary, strips] = JSON.parse(opener.dataset.gallery);
    dialog.querySelector("h2").textContent = title;
    dialog.querySelector(".note").textContent = strips.length ? summary : `${summary}. The page has no picture of them.`;
    dialog.querySelector(".strips").replaceChildren(
      ...strips.flatMap(([name, numbers]) => [
        element("h3", { textContent: name }),
        element("div", { className: "cards" }, ...cardsOf(opener, numbers)),
      ]),
    );
    opener.focus(); // closing the dialog brings the keyboard back here
    dialog.showModal();
    dialog.scrollTop = 0;
  });
  dialog.querySelector("button").addEventListener("click", () => dialog.close());
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close()); // on the backdrop
  dialog.addEventListener("close", () => dialog.querySelector(".strips").replaceChildren());
}

function setUpThreshold(panel) {
  const slider = panel.querySelector("input");
  const points = JSON.parse(slider.dataset.points);

  function show() {
    const [confidence, kept, accuracy] = points[slider.value];
    const place = panel.querySelector("polyline").points[slider.value];
    panel.querySelector(".marker").setAttribute("cx", place.x);
    panel.querySelector(".marker").setAttribute("cy", place.y);
    const text = `A confidence of at least ${confidence} keeps ${percent(kept)} of the images, and ${percent(accuracy)} of those are right.`;
    panel.querySelector("output").textContent = text;
    slider.setAttribute("aria-valuetext", text);
  }

  slider.addEventListener("input", show);
  show();
}

// A ticked box stands for a line of audit.csv. One image may have a box in several sections.
function setUpRejections(bar) {
  const boxes = all("input[type=checkbox]");
  const rejected = new Set(boxes.filter((box) => box.checked).map((box) => box.value)); // as after a reload
  let isSaved = true;

  function show() {
    for (const box of boxes) box.checked = rejected.has(box.value);
    bar.querySelector("[role=status]").textContent = `${count(rejected.size)} rejected`;
  }

  function mark(changed, isRejected) {
    for (const box of changed) isRejected ? rejected.add(box.value) : rejected.delete(box.value);
    isSaved = !rejected.size;
    show();
  }

  for (const box of boxes) {
    box.addEventListener("change", () => mark([box], box.checked));
    box.closest("figure").querySelector("img").addEventListener("click", () => box.click());
  }
  for (const button of all("[data-reject-shown]")) {
    const shown = () => all(".items > :not([hidden]) input:not([data-kept])", button.closest(".panel"));
    button.addEventListener("click", () => mark(shown(), true));
  }
  bar.querySelector("button").addEventListener("click", () => {
    const lines = [...rejected].map((line) => Uint8Array.from(atob(line), (letter) => letter.charCodeAt(0)));
    element("a", { download: "rejected.csv", href: URL.createObjectURL(new Blob(lines, { type: "text/csv" })) }).click();
    isSaved = true;
  });
  addEventListener("beforeunload", (event) => isSaved || event.preventDefault());
  show();
}

all("[data-first]").forEach(setUpList);
all(".tabs").forEach(setUpTabs);
all("[data-pictures]").forEach((cards) => cards.append(...cardsOf(cards, JSON.parse(cards.dataset.pictures))));
all("dialog").forEach(setUpGalleries);
all(".threshold").forEach(setUpThreshold);
all(".rejections").forEach(setUpRejections);
