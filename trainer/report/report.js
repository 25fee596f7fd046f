const cards = [...document.querySelectorAll("article")];
const saveButton = document.getElementById("save");
const getLabel = (card) => card.querySelector("select").value;
const getStorageKey = (card) => `edge-inspect/${storageKey}/${card.dataset.path}`;
let isVolatile = false;

function render() {
  for (const card of cards) {
    card.classList.toggle("decided", getLabel(card) !== "");
    for (const button of card.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.value === getLabel(card));
    }
  }
  const count = cards.filter(getLabel).length;
  const earlier = earlierCorrections.length ? `, and ${earlierCorrections.length} earlier` : "";
  document.getElementById("decided").textContent = `${count} of ${cards.length} decided${earlier}`;
  saveButton.disabled = count === 0;
}

// Where the browser blocks storage, the page warns before it is left with unsaved decisions.
function withStorage(action) {
  try {
    action(localStorage);
    return true;
  } catch {
    return false;
  }
}

function restoreDecisions() {
  withStorage((storage) => {
    for (const card of cards) {
      const select = card.querySelector("select");
      select.value = storage.getItem(getStorageKey(card)) ?? "";
      select.selectedIndex = Math.max(select.selectedIndex, 0);
    }
  });
  render();
}

for (const card of cards) {
  const select = card.querySelector("select");
  select.onchange = () => {
    if (!withStorage((storage) => storage.setItem(getStorageKey(card), select.value))) {
      isVolatile = true;
    }
    render();
  };
  for (const button of card.querySelectorAll("button")) {
    button.onclick = () => {
      select.value = select.value === button.value ? "" : button.value;
      select.onchange();
    };
  }
  card.querySelector(".thumbnail").onclick = (event) => event.target.classList.toggle("large");
}

saveButton.onclick = () => {
  // The apostrophe keeps a spreadsheet from running a name as a formula.
  const quoteCell = (text) => `"${text.replace(/^[=+\-@\t\r]/, "'$&").replaceAll('"', '""')}"`;
  const decisions = cards.filter(getLabel).map((card) => [card.dataset.path, getLabel(card), card.dataset.group, ""]);
  const lines = [...earlierCorrections, ...decisions].map((row) => `${row.map(quoteCell)}\r\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(["\ufeffpath,label,group,mask\r\n", ...lines]));
  link.download = "corrections.csv";
  link.click();
  isVolatile = false;
};

addEventListener("beforeunload", (event) => isVolatile && event.preventDefault());
addEventListener("pageshow", restoreDecisions);
addEventListener("storage", restoreDecisions);
