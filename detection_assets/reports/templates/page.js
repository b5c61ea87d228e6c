const all = (selector, within = document) => [...within.querySelectorAll(selector)];

function makeSortable(table) {
  const number = (cell) => parseFloat(cell.textContent.replaceAll(",", "").replace("−", "-"));
  for (const heading of all("thead th", table)) {
    heading.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      for (const other of all("thead th", table)) other.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      const isText = heading.matches(".text, :first-child");
      const rows = all("tbody tr", table).sort((...pair) => {
        const [first, second] = pair.map((row) => row.cells[heading.cellIndex]);
        const unmeasuredLast = isNaN(number(first)) - isNaN(number(second));
        const byNumber = isText ? 0 : unmeasuredLast || sign * (number(first) - number(second));
        return byNumber || sign * first.textContent.localeCompare(second.textContent, "en", { numeric: true });
      });
      table.tBodies[0].append(...rows);
    });
  }
}

function makeBrowsable(gallery) {
  const dialog = document.querySelector("dialog");
  const cards = all("figure", gallery);
  const chosen = (name) => gallery.querySelector(`select[name=${name}]`)?.value;
  const matches = (className, kind) =>
    (!chosen("class") || chosen("class") === className) && (!chosen("kind") || chosen("kind") === kind);

  gallery.addEventListener("change", () => {
    for (const box of all("input", gallery)) gallery.classList.toggle(`without-${box.name}`, !box.checked);
    for (const card of cards) card.hidden = !JSON.parse(card.dataset.tags).some((tag) => matches(...tag));
    for (const mark of all(".marks > g", gallery)) {
      mark.classList.toggle("filtered", !matches(mark.dataset.class, mark.dataset.kind));
    }
    gallery.querySelector("output").value = `${cards.filter((card) => !card.hidden).length} of ${cards.length} shown`;
  });
  for (const card of cards) {
    card.querySelector("button").addEventListener("click", () => {
      dialog.className = gallery.className;
      dialog.replaceChildren(card.cloneNode(true));
      dialog.showModal();
    });
  }
  dialog.onclick = (event) => event.target.closest("figcaption") || dialog.close(); // a path can be selected
}

function makeTunable(section) {
  const moved = new Map();
  const share = (part, whole) => (whole ? (part / whole).toFixed(3) : "–");
  for (const row of all("tbody tr", section)) {
    const slider = row.querySelector("input");
    const points = JSON.parse(row.dataset.points);
    const objects = Number(row.dataset.objects);
    const curve = all("[data-series]", section.querySelector(".plot")).find((g) => g.dataset.series === row.dataset.class);

    const show = () => {
      const [threshold, hits, falseAlarms] = points[slider.value];
      const reported = hits + falseAlarms;
      const texts = [threshold < 1 ? threshold.toFixed(3) : "off", share(hits, reported), share(hits, objects), falseAlarms];
      texts.forEach((text, column) => (row.cells[2 + column].textContent = text));
      const place = reported ? `M${(100 * hits) / objects} ${(100 * falseAlarms) / reported}h.001` : "";
      curve?.querySelector(".chosen").setAttribute("d", place);
      return threshold;
    };
    show();
    slider.addEventListener("input", () => {
      moved.set(row.dataset.class, show());
      const choice = section.querySelector(".choice");
      if (!choice) return;
      choice.hidden = false;
      const entries = [...moved].map(([name, threshold]) => `${JSON.stringify(name)}: ${threshold}`);
      choice.querySelector("code").textContent = `score_thresholds: {${entries.join(", ")}}`;
    });
  }
}

all(".sortable").forEach(makeSortable);
all("section.gallery").forEach(makeBrowsable);
all("#thresholds").forEach(makeTunable);
