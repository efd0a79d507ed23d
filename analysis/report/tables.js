"use strict";
// Sorting, filtering and layout of the report's tables. Without this script, every row is shown.

const INITIAL_ROW_COUNT = 16;
const MIN_FILTERED_ROW_COUNT = 4;
const collator = new Intl.Collator("en", { numeric: true });

// Return the value of a cell such as "1,024", "8/255" or "50.0* [9.5, 90.5]", or NaN for "-".
function parseNumber(text) {
  const [numerator, denominator = "1"] = text.replaceAll(",", "").split("/");
  return parseFloat(numerator) / parseFloat(denominator);
}

function sortRows(rows, heading, direction) {
  const getText = (row) => row.cells[heading.cellIndex].textContent;
  if (!heading.classList.contains("number")) {
    return rows.toSorted((first, second) => direction * collator.compare(getText(first), getText(second)));
  }
  const numbers = new Map(rows.map((row) => [row, parseNumber(getText(row))]));
  const absentRows = rows.filter((row) => Number.isNaN(numbers.get(row)));
  const presentRows = rows.filter((row) => !Number.isNaN(numbers.get(row)));
  return [...presentRows.sort((first, second) => direction * (numbers.get(first) - numbers.get(second))), ...absentRows];
}

// A model name has no spaces, so it gets line break opportunities after its separators.
function addLineBreaks(element) {
  const parts = element.textContent.split(/(?<=[_+])|(?<=[./])(?=[a-z])/i);
  element.replaceChildren(...parts.flatMap((part) => [document.createElement("wbr"), part]).slice(1));
}

// A table that is wider than the page shows each row as a block of labelled values.
function fitTable(container) {
  container.classList.remove("stacked");
  container.classList.toggle("stacked", container.querySelector("table").offsetWidth > container.clientWidth);
}

function setUpTable(container) {
  const body = container.querySelector("tbody");
  const headings = [...container.querySelectorAll("th")];
  const filterInput = container.querySelector("input");
  const status = container.querySelector("output");
  const showAllButton = container.querySelector(".show-all");
  const originalRows = [...body.rows];
  const searchTexts = new Map();
  let rows = originalRows;
  let maxRowCount = container.closest("#result") ? 2 * INITIAL_ROW_COUNT : INITIAL_ROW_COUNT;

  for (const row of rows) {
    const cells = [...row.cells];
    searchTexts.set(row, cells.map((cell) => cell.firstChild?.textContent ?? "").join(" ").toLowerCase());
    cells.forEach((cell, index) => (cell.dataset.heading = headings[index].textContent));
  }
  container.querySelectorAll("th button, td:not(.number)").forEach(addLineBreaks);

  function updateRows() {
    const terms = filterInput.value.toLowerCase().split(/\s+/);
    const matchingRows = rows.filter((row) => terms.every((term) => searchTexts.get(row).includes(term)));
    const visibleRows = matchingRows.slice(0, maxRowCount);
    body.replaceChildren(...visibleRows);
    status.textContent = `${visibleRows.length} of ${rows.length} rows`;
    showAllButton.hidden = visibleRows.length === matchingRows.length;
    showAllButton.textContent = `Show all ${matchingRows.length} rows`;
    fitTable(container);
  }

  for (const heading of headings) {
    heading.querySelector("button").addEventListener("click", () => {
      const isDescending = heading.ariaSort === "ascending";
      headings.forEach((other) => (other.ariaSort = null));
      heading.ariaSort = isDescending ? "descending" : "ascending";
      rows = sortRows(originalRows, heading, isDescending ? -1 : 1);
      updateRows();
    });
  }
  filterInput.addEventListener("input", updateRows);
  showAllButton.addEventListener("click", () => {
    maxRowCount = Infinity;
    updateRows();
  });
  container.querySelector(".controls").hidden = rows.length < MIN_FILTERED_ROW_COUNT;
  addEventListener("resize", () => fitTable(container));
  updateRows();
}

document.querySelectorAll(".table-container").forEach(setUpTable);
