"use strict";

// In a notebook, a long table would push the next cell far down.
const PAGE = window.frameElement ? 10 : 50;
// Characters. A column with a longer text gives way when the table would not fit.
const LONG = 26;

// Only one page of rows is ever in the document, so a long table opens as fast as a short one.
function startGrid(section) {
  const find = (selector) => section.querySelector(selector);
  const { noun, columns } = JSON.parse(find("script").textContent);
  const everything = columns[0].cells.map((_, row) => row);
  const isLong = (column) => column.strings && everything.some((row) => shown(column, row).length > LONG);
  const long = new Set(columns.filter(isLong));
  let ordered = everything;
  let matching = everything;
  let first = 0;

  function shown(column, row) {
    const cell = column.cells[row];
    if (column.kind === "path") return column.strings[cell].split(/[\\/]/).pop();
    if (column.strings) return column.strings[cell];
    if (cell === null) return "-";
    if (cell === "Infinity") return "inf";
    if (cell === 0 || column.kind === "integer") return cell.toLocaleString("en");
    if (column.kind === "error" || cell >= 1e5) return cell.toExponential(1);
    return cell < 10 ? String(Number(cell.toPrecision(2))) : cell.toFixed(0);
  }

  function draw() {
    const rows = matching.slice(first, first + PAGE);
    const body = find("tbody");
    body.replaceChildren();
    for (const row of rows) {
      const line = body.insertRow();
      for (const column of columns) {
        const cell = line.insertCell();
        // In a cell that is cut off at its left, bdi keeps the text's own direction.
        cell.appendChild(document.createElement("bdi")).textContent = shown(column, row);
        cell.className = !column.strings ? "number" : long.has(column) ? "long" : "";
        if (column.strings) cell.title = column.strings[column.cells[row]];
      }
    }
    const [from, to, count] = [first + 1, first + rows.length, matching.length].map((n) => n.toLocaleString("en"));
    find("output").textContent = rows.length ? `${from} to ${to} of ${count}` : `No ${noun} matches`;
    find(".previous").disabled = first === 0;
    find(".next").disabled = first + PAGE >= matching.length;
  }

  function filter() {
    matching = ordered;
    for (const word of find("input").value.toLowerCase().split(/\s+/).filter(Boolean)) {
      const tests = columns
        .filter((column) => column.strings)
        .map((column) => [column.cells, column.strings.map((string) => string.toLowerCase().includes(word))]);
      matching = matching.filter((row) => tests.some(([cells, hit]) => hit[cells[row]]));
    }
    first = 0;
    draw();
  }

  function keys(column) {
    if (!column.strings) return column.cells.map((cell) => (cell === null ? -1 : Math.min(cell, Number.MAX_VALUE)));
    const sorted = [...column.strings].sort(new Intl.Collator("en", { numeric: true }).compare);
    const rank = new Map(sorted.map((string, i) => [string, i]));
    return column.cells.map((cell) => rank.get(column.strings[cell]));
  }

  function sort(column, header) {
    const before = header.ariaSort;
    const descending = before ? before === "ascending" : ["error", "ulps"].includes(column.kind);
    for (const other of header.parentNode.children) other.ariaSort = null;
    header.ariaSort = descending ? "descending" : "ascending";
    const key = keys(column);
    ordered = [...everything].sort((a, b) => (descending ? key[b] - key[a] : key[a] - key[b]));
    filter();
  }

  function turn(rows) {
    first += rows;
    draw();
  }

  for (const column of columns) {
    const header = find("thead tr").appendChild(document.createElement("th"));
    const button = header.appendChild(document.createElement("button"));
    if (!column.strings) header.className = "number";
    button.textContent = column.name;
    button.addEventListener("click", () => sort(column, header));
  }
  find("input").addEventListener("input", filter);
  find(".previous").addEventListener("click", () => turn(-PAGE));
  find(".next").addEventListener("click", () => turn(PAGE));
  filter();
}

document.querySelectorAll(".grid").forEach(startGrid);

const theme = document.getElementById("theme");
theme.hidden = false;
theme.addEventListener("click", () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});

// A notebook's theme need not be the system's. Light text around the frame means a dark one.
function followNotebook() {
  const ink = parent.getComputedStyle(window.frameElement).color.match(/[\d.]+/g);
  if (!ink) return; // the cell is not in the notebook's document at the moment
  const [red, green, blue] = ink.map(Number);
  document.documentElement.style.colorScheme = red + green + blue > 3 * 128 ? "dark" : "light";
}

// In a notebook, the frame takes the height of the report, and the colours of its surroundings.
if (window.frameElement) {
  followNotebook();
  new MutationObserver(followNotebook).observe(parent.document.body, { attributes: true });
  theme.hidden = true;
  new ResizeObserver(() => {
    window.frameElement.style.height = `${document.body.offsetHeight + 2}px`;
  }).observe(document.body);
}
