"use strict";

// Unfolding more cases than this would bury the list and make each keystroke slow.
const MAX_UNFOLDED_CASES = 100;

const [filters, search, verdict, profile, clear, shown] = [
  "filters", "search", "verdict", "profile", "clear", "shown",
].map((id) => document.getElementById(id));

const clauses = Array.from(document.querySelectorAll(".clause"), (element) => ({
  element,
  openAtFirst: element.open,
  text: element.querySelector("summary .about").textContent.toLowerCase(),
  cases: Array.from(element.querySelectorAll(".cases > li"), (item) => ({ element: item, text: null })),
}));

function hasVerdict(item) {
  if (verdict.value === "objected") return "objected" in item.element.dataset;
  return !verdict.value || item.element.dataset.verdict === verdict.value;
}

function hasWords(item, words) {
  return words.every((word) => (item.text ??= item.element.textContent.toLowerCase()).includes(word));
}

function applyFilters() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  let visibleCases = 0;
  for (const clause of clauses) {
    const inProfile = !profile.value || clause.element.dataset.profile === profile.value;
    const wordsLeft = words.filter((word) => !clause.text.includes(word));
    const before = visibleCases;
    for (const item of clause.cases) {
      const visible = inProfile && hasVerdict(item) && hasWords(item, wordsLeft);
      item.element.toggleAttribute("hidden", !visible);
      visibleCases += visible;
    }
    clause.element.toggleAttribute("hidden", visibleCases === before);
  }
  const unfold = Boolean(words.length || verdict.value) && visibleCases <= MAX_UNFOLDED_CASES;
  for (const clause of clauses) clause.element.open = unfold || clause.openAtFirst;
  const visibleClauses = clauses.filter((clause) => !clause.element.hidden).length;
  shown.textContent = visibleClauses ? `Clauses: ${visibleClauses} of ${clauses.length}.` : "Nothing matches.";
}

function resetFilters(chosenProfile) {
  filters.reset();
  profile.value = chosenProfile;
  applyFilters();
}

async function copyCommand(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  try {
    await navigator.clipboard.writeText(command.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Press Ctrl+C"; // no clipboard on a page served over plain HTTP
  }
}

filters.addEventListener("input", applyFilters);
filters.addEventListener("submit", (event) => event.preventDefault());
clear.addEventListener("click", () => resetFilters(""));
document.addEventListener("click", ({ target }) => {
  if (target.matches("a[data-profile]")) resetFilters(target.dataset.profile);
  if (target.matches("button.copy")) copyCommand(target);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== search && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.focus();
  }
});

if (clauses.length) {
  filters.hidden = false;
  applyFilters();
}
