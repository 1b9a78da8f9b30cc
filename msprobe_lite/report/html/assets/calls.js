"use strict";
// Filters and pages the list of calls. A search reads each distinct text once, and then compares only numbers.
// A call is identified by `offset`, the position of its first number in `cells`.
const [STATUS, NUMBER, STEP, OPERATOR, RANK, PHASE, MODULE, SOURCE, MESSAGE, WIDTH] = Array(10).keys();
const PAGE = 50;
const byId = (id) => document.getElementById(id);
const { statuses, texts, cells } = JSON.parse(byId("data").textContent);
const lowered = texts.map((text) => text.toLowerCase());
const worstFirst = Array.from({ length: cells.length / WIDTH }, (_, call) => call * WIDTH);
worstFirst.sort((one, other) => cells[one + STATUS] - cells[other + STATUS]);
const menus = [
  [byId("status"), STATUS, statuses],
  [byId("operator"), OPERATOR, texts],
  [byId("rank"), RANK, texts],
];
let found = [];
let first = 0;

function matcher(word) {
  const matches = lowered.map((text) => text.includes(word));
  // A call's name, such as Aten.mm.12, is stored in two parts.
  const [, operator, number] = word.match(/^(.+)\.(\d+)$/) ?? [];
  return (offset) =>
    matches[cells[offset + OPERATOR]] || matches[cells[offset + PHASE]] || matches[cells[offset + MODULE]] ||
    matches[cells[offset + SOURCE]] || matches[cells[offset + MESSAGE]] ||
    (cells[offset + NUMBER] === Number(number) && lowered[cells[offset + OPERATOR]].endsWith(operator));
}

function filter() {
  const chosen = [...menus, [byId("step"), STEP]].filter(([control]) => control.value !== "");
  const tests = chosen.map(([control, column]) => {
    const wanted = Number(control.value);
    return (offset) => cells[offset + column] === wanted;
  });
  tests.push(...byId("search").value.toLowerCase().split(/\s+/).filter(Boolean).map(matcher));
  found = tests.reduce((calls, test) => calls.filter(test), worstFirst);
  show(0);
}

function show(start) {
  first = start;
  const page = found.slice(first, first + PAGE);
  byId("rows").replaceChildren(...page.map(row));
  const count = (number) => number.toLocaleString("en");
  byId("found").textContent = page.length
    ? `${count(first + 1)} to ${count(first + page.length)} of ${count(found.length)}`
    : "no call matches";
  byId("earlier").disabled = first === 0;
  byId("later").disabled = first + PAGE >= found.length;
}

function row(offset) {
  const text = (column) => texts[cells[offset + column]];
  const line = document.createElement("tr");
  const badge = line.insertCell().appendChild(document.createElement("span"));
  badge.textContent = statuses[cells[offset + STATUS]];
  badge.className = `badge ${badge.textContent}`;
  const name = `${text(OPERATOR)}.${cells[offset + NUMBER]}`;
  const source = text(SOURCE).split("/").pop();
  for (const value of [name, text(RANK), cells[offset + STEP], text(PHASE), text(MODULE), source, text(MESSAGE)]) {
    line.insertCell().textContent = value;
  }
  line.cells[6].title = text(SOURCE);
  return line;
}

for (const [menu, column, names] of menus) {
  const present = [...new Set(worstFirst.map((offset) => cells[offset + column]))];
  const order = new Intl.Collator("en", { numeric: true });
  if (column !== STATUS) present.sort((one, other) => order.compare(names[one], names[other]));
  menu.append(...present.map((value) => new Option(names[value], value)));
}
for (const link of document.querySelectorAll("[data-operator]")) {
  link.addEventListener("click", () => {
    for (const id of ["search", "rank", "step"]) byId(id).value = "";
    byId("operator").value = texts.indexOf(link.dataset.operator);
    byId("status").value = statuses.indexOf(link.dataset.status);
    filter();
  });
}
document.querySelector(".filters").addEventListener("input", filter);
byId("earlier").addEventListener("click", () => show(first - PAGE));
byId("later").addEventListener("click", () => show(first + PAGE));
filter();
