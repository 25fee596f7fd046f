// Keeps a page current. A verdict has an expiry: unless the server renews it, it is removed.

const REQUEST_TIMEOUT_MS = 8000;
const FIRST_RESPONSE_TIMEOUT_MS = 5000;
const PREVIEW_PERIOD_MS = 250;

const expiryTimers = new Map();
const renderedHtml = new Map();

function clearVerdict(id, templateId, style) {
  const slot = document.getElementById(id);
  slot.className = `${slot.classList[0]} ${style}`;
  slot.replaceChildren(document.getElementById(templateId).content.cloneNode(true));
  renderedHtml.delete(id);
}

function setExpiry(id, delayMs) {
  clearTimeout(expiryTimers.get(id));
  expiryTimers.set(id, setTimeout(clearVerdict, delayMs, id, "disconnected", "off"));
}

// Each element of a response replaces the page's element with the same id.
function renderFragments(html, ageMs) {
  const response = Object.assign(document.createElement("template"), { innerHTML: html });
  for (const fragment of [...response.content.children]) {
    const slot = document.getElementById(fragment.id);
    if (!slot) continue;
    if (fragment.dataset.validMs) {
      const remainingMs = fragment.dataset.validMs - ageMs;
      if (remainingMs <= 0 || document.hidden) continue;
      setExpiry(fragment.id, remainingMs);
      delete fragment.dataset.validMs;
    }
    if (renderedHtml.get(fragment.id) !== fragment.outerHTML) {
      renderedHtml.set(fragment.id, fragment.outerHTML);
      slot.replaceWith(fragment);
    }
  }
}

async function pollUrl(url, periodMs, handleResponse) {
  for (;;) {
    const startTime = performance.now();
    try {
      if (!document.hidden) {
        const response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
        if (response.redirected) return redirectToSignIn(response.url);
        if (response.ok) await handleResponse(response, startTime);
      }
    } catch {
      // The verdict expires, which reports the failure.
    }
    await new Promise((resolve) => setTimeout(resolve, startTime + periodMs - performance.now()));
  }
}

function redirectToSignIn(signInUrl) {
  const url = new URL(signInUrl);
  url.searchParams.set("next", location.pathname + location.search);
  location.assign(url);
}

async function renderPreview(figure, response) {
  const image = figure.querySelector("img");
  const previousUrl = image.src;
  if (response.status === 200) image.src = URL.createObjectURL(await response.blob());
  image.hidden = response.status !== 200;
  figure.querySelector("figcaption").textContent = response.headers.get("X-Caption") ?? "";
  URL.revokeObjectURL(previousUrl);
}

// Timers do not run while a panel sleeps, so a hidden page keeps no verdict. It shows the neutral
// placeholder, because a page is also hidden when it is left.
function resetVerdicts() {
  for (const { id } of document.querySelectorAll(".verdict, .chip")) {
    clearVerdict(id, "loading", "idle");
    if (document.hidden) clearTimeout(expiryTimers.get(id));
    else setExpiry(id, FIRST_RESPONSE_TIMEOUT_MS);
  }
}
resetVerdicts();
document.addEventListener("visibilitychange", resetVerdicts);

for (const { dataset } of document.querySelectorAll("[data-poll]")) {
  pollUrl(dataset.poll, Number(dataset.periodMs), async (response, startTime) => {
    const html = await response.text();
    renderFragments(html, performance.now() - startTime);
  });
}

for (const figure of document.querySelectorAll("[data-preview]")) {
  pollUrl(figure.dataset.preview, PREVIEW_PERIOD_MS, (response) => renderPreview(figure, response));
}

// A stopped clock reveals a hung browser.
function updateClock() {
  document.getElementById("clock").textContent = new Date().toLocaleTimeString("en-GB");
  setTimeout(updateClock, 1000 - (Date.now() % 1000));
}
updateClock();
