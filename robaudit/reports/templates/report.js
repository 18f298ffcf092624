// The tables of samples. Only one page of rows is ever in the document, and only as text.
const PAGE = 20;

function showSamples(card) {
  const find = (selector) => card.querySelector(selector);
  const [names, words, rows] = JSON.parse(find("script").textContent);
  for (const row of rows) row[12] = row.slice(12).join(" ") || null; // its findings come last
  const asClass = (label) => names[label];
  const asPercent = (permille) => `${(permille / 10).toFixed(1)}%`;
  const asWord = (index) => words[index].replace("_", " ");
  // A column's title, its place in a row, how to show it, and whether it is a number.
  const columns = [
    ["Id", 1, String], ["Label", 2, asClass], ["Target", 11, asClass], ["Outcome", 3, asWord],
    ["Clean", 4, asClass], ["Confidence", 5, asPercent, true],
    ["Final", 6, asClass], ["Confidence", 7, asPercent, true], ["Stage", 8, asWord],
    ["Distance", 9, String, true], ["Loss change", 10, String, true], ["Findings", 12, String],
  ].filter(([, at]) => rows.some((row) => row[at] !== null));
  const text = (row, [, at, show]) => (row[at] === null ? "" : show(row[at]));
  const searched = columns.filter(([title, , , numeric]) => !numeric && title !== "Outcome");
  const collate = new Intl.Collator("en", { numeric: true }).compare;
  let matches = rows.sort((a, b) => a[0] - b[0]);
  let start = 0;

  function draw() {
    const body = document.createElement("tbody");
    for (const row of matches.slice(start, start + PAGE)) {
      const line = body.insertRow();
      for (const column of columns) {
        const cell = line.insertCell();
        cell.textContent = cell.title = text(row, column);
        cell.className = column[3] ? "n" : "";
        if (column[0] !== "Outcome") continue;
        cell.dataset.outcome = words[row[3]];
        cell.style.setProperty("--dot", `var(--${words[row[3]].replace("newly ", "")})`);
      }
    }
    find("tbody").replaceWith(body);
    const [from, to, of] = [start + 1, start + body.rows.length, matches.length]
      .map((count) => count.toLocaleString("en"));
    find("output").value = matches.length ? `${from} to ${to} of ${of}` : "No sample matches";
    find("[data-step='-1']").disabled = start === 0;
    find("[data-step='1']").disabled = start + PAGE >= matches.length;
  }

  function filter() {
    const sought = find("input").value.trim().toLowerCase();
    const outcome = find("select").value;
    matches = rows.filter((row) =>
      (!outcome || words[row[3]] === outcome || words[row[3]] === `newly ${outcome}`) &&
      (!sought || searched.some((column) => text(row, column).toLowerCase().includes(sought))));
    start = 0;
    draw();
  }

  function sort(column, heading) {
    const [, at, , numeric] = column;
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentNode.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    rows.sort((a, b) => (a[at] === null) - (b[at] === null) ||
      sign * (numeric ? a[at] - b[at] : collate(text(a, column), text(b, column))));
    filter();
  }

  const header = find("thead").insertRow();
  for (const column of columns) {
    const heading = header.appendChild(document.createElement("th"));
    const button = heading.appendChild(document.createElement("button"));
    heading.className = column[3] ? "n" : "";
    button.textContent = column[0];
    button.onclick = () => sort(column, heading);
  }
  for (const index of new Set(rows.map((row) => row[3]))) {
    find("select").add(new Option(asWord(index), words[index]));
  }
  for (const button of card.querySelectorAll("[data-step]")) {
    button.onclick = () => {
      start += PAGE * button.dataset.step;
      draw();
    };
  }
  find("input").oninput = find("select").onchange = filter;
  draw();
}

document.querySelectorAll(".samples").forEach(showSamples);
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = () => void (document.querySelector(link.hash).open = true);
}
addEventListener("beforeprint", () => {
  for (const spec of document.querySelectorAll(".card details")) spec.open = true;
});
