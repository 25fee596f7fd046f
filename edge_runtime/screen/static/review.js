// The review page: image loading, the box tools, keyboard shortcuts, and guards against double taps.

import { BoxEditor } from "./box_editor.js";

const DOUBLE_TAP_MS = 300;
const REPEATED_UNDO_MS = 1000;
const RESUBMIT_MS = 3000;

const find = (selector) => document.querySelector(selector);

function enableLater(selector, delayMs) {
  setTimeout(() => find(selector)?.removeAttribute("disabled"), delayMs);
}

async function loadImage(url) {
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  return image;
}

// The small overlay stands in while the original loads, so a slow image does not block a decision.
async function setUpImage(section) {
  const svg = section.querySelector("svg");
  const showImage = (url, width, height) => {
    for (const [key, value] of Object.entries({ href: url, width, height })) {
      svg.querySelector("image").setAttribute(key, value);
    }
  };
  const [original, overlay] = [section.dataset.original, section.dataset.overlay].map(loadImage);
  const first = await Promise.any([original, overlay]).catch(() => null);
  section.querySelector("[data-state=loading]").hidden = true;
  section.querySelector("[data-state=failed]").hidden = Boolean(first);
  if (!first) return;
  showImage(first.src, first.naturalWidth, first.naturalHeight);
  svg.setAttribute("viewBox", `0 0 ${first.naturalWidth} ${first.naturalHeight}`);
  enableLater(".needs-image", DOUBLE_TAP_MS);

  const caption = section.querySelector("figcaption");
  caption.textContent = "Loading the full picture…";
  const image = await original.catch(() => null);
  caption.textContent = "The full picture cannot be loaded";
  if (!image) return;
  const size = [image.naturalWidth, image.naturalHeight];
  showImage(image.src, ...size);
  setUpEditor(section, size, (isOverlay) => showImage(isOverlay ? section.dataset.overlay : image.src, ...size));
}

function setUpEditor(section, size, setOverlay) {
  const getTool = (name) => section.querySelector(`[data-tool=${name}]`);
  const select = section.querySelector("select");
  const { boxes, maxBoxes } = section.dataset;
  const editor = new BoxEditor(section.querySelector("svg"), ...size, JSON.parse(boxes), Number(maxBoxes), () => {
    const confirmed = editor.boxes.filter(({ hint }) => !hint).map(({ label, box }) => ({ label, box }));
    for (const input of document.querySelectorAll("[name=boxes]")) input.value = JSON.stringify(confirmed);
    select.disabled = getTool("delete").disabled = !editor.selected;
    select.value = editor.selected?.label ?? "";
    const action = editor.isPanning ? "Drag to slide the picture" : "Drag to mark a defect";
    section.querySelector("figcaption").textContent = `${Math.round(100 * editor.magnification)}% · ${action}`;
  });
  const toggle = (button) => (button.ariaPressed = String(button.ariaPressed !== "true")) === "true";
  const actions = {
    "zoom-in": () => editor.zoomIn(),
    "zoom-out": () => editor.zoomOut(),
    pan: (button) => (editor.isPanning = toggle(button)),
    overlay: (button) => setOverlay(toggle(button)),
    delete: () => editor.deleteSelected(),
  };
  for (const [name, action] of Object.entries(actions)) {
    getTool(name).addEventListener("click", ({ currentTarget }) => {
      action(currentTarget);
      currentTarget.blur();
      editor.render();
    });
  }
  select.addEventListener("change", () => {
    const isNew = "new" in select.selectedOptions[0].dataset;
    const label = isNew ? prompt("What is this defect called?")?.trim() : select.value;
    if (isNew && label) select.add(new Option(label, label), select.length - 1);
    editor.selected.label = label ?? editor.selected.label;
    select.blur();
    editor.render();
  });
  section.querySelector(".tools").disabled = false;
  editor.render();
}

function setUpClassScrolling(list, button) {
  const isAtEnd = () => list.scrollTop + list.clientHeight >= list.scrollHeight - 1;
  const updateButton = () => {
    button.hidden &&= list.scrollHeight <= list.clientHeight;
    button.textContent = isAtEnd() ? "▲ First ones" : "▼ More";
  };
  list.addEventListener("scroll", updateButton);
  new ResizeObserver(updateButton).observe(list);
  button.addEventListener("click", () => {
    list.scrollTop = isAtEnd() ? 0 : list.scrollTop + 0.8 * list.clientHeight;
    button.blur();
  });
}

// The cookie expires with the shift, so that the next shift does not decide under this name.
function setUpReviewerName(input) {
  const shiftEnd = Date.now() + 1000 * input.dataset.maxAgeS;
  input.addEventListener("input", () => {
    const maxAgeS = Math.max(600, Math.round((shiftEnd - Date.now()) / 1000));
    document.cookie = `reviewer=${encodeURIComponent(input.value)}; path=/; max-age=${maxAgeS}; samesite=lax`;
  });
  input.addEventListener("change", () => input.blur());
}

// Back to the search that led here, however many decisions were made meanwhile.
function setUpBackLink(link) {
  const referrer = document.referrer && new URL(document.referrer);
  if (referrer.origin === location.origin && !referrer.pathname.startsWith(location.pathname)) {
    sessionStorage.setItem("back", referrer.href);
  }
  link.href = sessionStorage.getItem("back") ?? link.href;
}

let isSubmitting = false;
document.addEventListener("submit", (event) => {
  if (isSubmitting) return event.preventDefault();
  isSubmitting = true;
  setTimeout(() => (isSubmitting = false), RESUBMIT_MS);
  sessionStorage.setItem("wasUndo", event.target.querySelector(".undo") ? "yes" : "");
});

document.addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (event.repeat || event.ctrlKey || event.altKey || event.metaKey) return;
  if (key === "escape") event.target.blur();
  if (event.target.matches(key === "enter" ? "input, select, button, a" : "input, select")) return;
  const control = find(`[data-key~="${CSS.escape(key)}"]`);
  if (!control || control.matches(":disabled")) return;
  event.preventDefault();
  if (control.matches("input")) control.focus();
  else control.click();
});

// After an undo the next page has an Undo button in the same position, for the decision before.
enableLater(".undo", sessionStorage.getItem("wasUndo") ? REPEATED_UNDO_MS : DOUBLE_TAP_MS);
enableLater(".guarded", DOUBLE_TAP_MS);
setUpReviewerName(find("#reviewer"));
if (find("[data-back]")) setUpBackLink(find("[data-back]"));
if (find(".editor")) {
  setUpImage(find(".editor"));
  setUpClassScrolling(find(".classes"), find(".scroll"));
}
