"use strict";
// A report's text reaches the page only as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const { outcomes, runs, timings } = JSON.parse(byId("data").textContent);
const FAULTS = outcomes.slice(outcomes.indexOf("wrong"));
const OP_AREAS = ["opinfo", "operators", "arguments", "core-aten"];
const PAGE = 100;
let shown = PAGE;

function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "line", "circle", "text", "title"].includes(tag);
  const space = `http://www.w3.org/${isDrawn ? "2000/svg" : "1999/xhtml"}`;
  const element = document.createElementNS(space, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) element.append(child);
  return element;
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(key(item))) groups.set(key(item), []);
    groups.get(key(item)).push(item);
  }
  return groups;
}

function opOf([area, first, second]) {
  if (!OP_AREAS.includes(area) || !first) return "";
  const name = first === "nan-and-inf" && second ? second : first;
  return name.replace(/^F\./, "").split(area === "core-aten" ? /[.-]/ : "-")[0];
}

const results = runs.flatMap((run, index) =>
  run.cases.map(([id, outcome, message, error, bound]) => {
    const parts = id.split("/");
    const text = `${id}\n${message ?? ""}`.toLowerCase();
    return { run: index, id, outcome, message, error, bound, text, area: parts[0], op: opOf(parts) };
  }));
const count = (items, kinds) => items.filter((item) => kinds.includes(item.outcome)).length;
const chip = (outcome, text = outcome) => make("span", { class: `chip ${outcome}` }, text);

function choose(filters) {
  for (const [name, value] of Object.entries(filters)) byId(name).value = value;
  render();
  byId("listing").scrollIntoView();
}

function drawRuns(columns, items) {
  byId("runs").replaceChildren(...columns.map((index) => {
    const own = items.filter((item) => item.run === index);
    const present = outcomes.map((name) => [name, count(own, [name])]).filter(([, n]) => n);
    const totals = present.map(([name, n]) => `${n} ${name}`).join(", ") || "no cases";
    const parts = present.map(([name, n]) => {
      const part = make("span", { class: name, title: `${n} ${name}` });
      part.style.flexGrow = n;
      return part;
    });
    const score = own.length ? `${Math.floor(count(own, ["passed"]) * 1000 / own.length) / 10}%` : "";
    return make("div", { class: "run" },
      make("strong", {}, runs[index].label), make("span", { class: "score" }, score),
      make("div", { class: "bar", role: "img", "aria-label": totals }, parts),
      make("small", {}, make("b", {}, `${totals}. `), `${runs[index].facts}. ${runs[index].notes}`));
  }));
}

function fill(id, first, columns, rows) {
  const names = [first, ...columns.map((index) => runs[index].label)];
  const head = make("tr", {}, names.map((name) => make("th", { scope: "col" }, name)));
  byId(id).replaceChildren(make("thead", {}, head), make("tbody", {}, rows));
}

function drawMatrix(key, columns, items, order) {
  const groups = [...groupBy(items.filter((item) => item[key]), (item) => item[key])];
  groups.sort(([a, x], [b, y]) => order(x, y) || a.localeCompare(b));
  fill(`${key}s`, key, columns, groups.map(([name, members]) =>
    make("tr", {}, make("th", { scope: "row" }, name), columns.map((index) => {
      const own = members.filter((item) => item.run === index);
      if (count(own, ["skipped"]) === own.length) {
        return make("td", { class: "none" }, own.length ? "skipped" : "not run");
      }
      const passed = count(own, ["passed"]), faults = count(own, FAULTS);
      const cell = make("td", { class: "share" },
        make("button", { click: () => choose({ [key]: name, backend: index }) },
          `${passed}/${own.length}`, faults ? make("span", { class: "faults" }, `✕${faults}`) : ""));
      cell.style.setProperty("--share", passed / own.length);
      return cell;
    }))));
}

function drawPlot(index, items) {
  const [LOW, HIGH, SIZE, LEFT, TOP] = [-9, 1, 210, 44, 8];
  const along = (value) => (Math.min(Math.max(Math.log10(value), LOW), HIGH) - LOW) / (HIGH - LOW);
  const x = (value) => Math.round(LEFT + along(value) * SIZE);
  const y = (value) => Math.round(TOP + (1 - along(value)) * SIZE);
  const [left, right, bottom] = [LEFT, LEFT + SIZE, TOP + SIZE];
  const grid = [-8, -6, -4, -2, 0].flatMap((power) => {
    const at = 10 ** power, label = power ? `1e${power}` : "1";
    return [
      make("line", { x1: x(at), x2: x(at), y1: TOP, y2: bottom }),
      make("line", { x1: left, x2: right, y1: y(at), y2: y(at) }),
      make("text", { x: x(at), y: bottom + 15, "text-anchor": "middle" }, label),
      make("text", { x: left - 5, y: y(at) + 3, "text-anchor": "end" }, label),
    ];
  });
  const measured = items.filter((item) => item.run === index && item.bound);
  measured.sort((a, b) => outcomes.indexOf(a.outcome) - outcomes.indexOf(b.outcome));
  const spots = groupBy(measured, (item) => `${x(item.bound)} ${y(item.error ?? 0)} ${item.outcome}`);
  const dots = [...spots.values()].map(([item, ...others]) => make("circle",
    { cx: x(item.bound), cy: y(item.error ?? 0), r: 2.5, class: item.outcome,
      click: () => choose({ search: item.id }) },
    make("title", {}, `${item.id}: error ${item.error}, bound ${item.bound}`,
      others.length ? `, and ${others.length} more` : "")));
  const broken = measured.filter((item) => item.error > item.bound).length;
  const caption = `${broken} of ${measured.length} over the bound`;
  return make("figure", {}, make("figcaption", {}, runs[index].label, " ", make("small", {}, caption)),
    make("svg", { viewBox: `0 0 ${right + 8} ${bottom + 32}`, role: "img", "aria-label": caption },
      grid, make("line", { class: "limit", x1: left, y1: bottom, x2: right, y2: TOP }), dots,
      make("text", { x: left + SIZE / 2, y: bottom + 29, "text-anchor": "middle" }, "bound"),
      make("text", { transform: `translate(9 ${TOP + SIZE / 2}) rotate(-90)`, "text-anchor": "middle" }, "error")));
}

function details(members, width) {
  return make("tr", { class: "details" }, make("td", { colspan: width }, members.flatMap((item) => [
    make("div", {}, chip(item.outcome, `${runs[item.run].label}: ${item.outcome}`),
      item.bound ? make("small", {}, ` error ${item.error}, bound ${item.bound}`) : ""),
    item.message ? make("pre", {}, item.message) : "",
  ])));
}

function drawCases(columns, items) {
  const ids = [...new Set(items.map((item) => item.id))].sort();
  const all = groupBy(results.filter((item) => columns.includes(item.run)), (item) => item.id);
  fill("cases", "case", columns, ids.slice(0, shown).map((id) => {
    const toggle = ({ currentTarget: button }) => {
      const isOpen = button.ariaExpanded === "true";
      button.ariaExpanded = !isOpen;
      if (isOpen) row.nextSibling.remove();
      else row.after(details(all.get(id), columns.length + 1));
    };
    const row = make("tr", {},
      make("th", { scope: "row" }, make("button", { click: toggle, "aria-expanded": false }, id)),
      columns.map((index) => {
        const item = all.get(id).find((each) => each.run === index);
        return item ? make("td", {}, chip(item.outcome)) : make("td", { class: "none" }, "not run");
      }));
    return row;
  }));
  byId("count").textContent = ids.length
    ? `${Math.min(shown, ids.length)} of ${ids.length} shown. An id opens its messages.`
    : "No case matches the filters.";
  byId("more").hidden = shown >= ids.length;
}

function drawTimings({ title, contestants, rows }) {
  const head = ["workload", ...contestants].map((name) => make("th", { scope: "col" }, name));
  const body = rows.map(([workload, times]) => {
    const known = times.filter((time) => time);
    return make("tr", {}, make("th", { scope: "row" }, workload), times.map((time) => {
      if (!time) return make("td", { class: "none" }, "no result");
      const text = `${Number((time * 1000).toPrecision(3))}`;
      const cell = make("td", { class: "time" }, time > Math.min(...known) ? text : make("b", {}, text));
      cell.style.setProperty("--share", time / Math.max(...known));
      return cell;
    }));
  });
  return make("div", { class: "scroll" }, make("table", {}, make("caption", {}, title),
    make("thead", {}, make("tr", {}, head)), make("tbody", {}, body)));
}

function render(rows = PAGE) {
  shown = rows;
  const [search, backend, area, op, outcome] =
    ["search", "backend", "area", "op", "outcome"].map((name) => byId(name).value);
  const columns = backend ? [Number(backend)] : [...runs.keys()];
  const wanted = search.trim().toLowerCase();
  const items = results.filter((item) => columns.includes(item.run) && item.text.includes(wanted)
    && (!area || item.area === area) && (!op || item.op === op));
  // The outcome narrows the plots and the list only, or every score would be 0 or 100%.
  const kinds = outcome === "faults" ? FAULTS : outcome ? [outcome] : outcomes;
  const listed = items.filter((item) => kinds.includes(item.outcome));
  drawRuns(columns, items);
  drawMatrix("area", columns, items, () => 0);
  drawMatrix("op", columns, items, (a, b) => count(b, FAULTS) - count(a, FAULTS));
  byId("plots").replaceChildren(...columns.map((index) => drawPlot(index, listed)));
  drawCases(columns, listed);
}

const offer = (name, pairs) => {
  for (const [value, text] of pairs) byId(name).append(make("option", { value }, text));
};
offer("backend", runs.map((run, index) => [index, run.label]));
offer("outcome", outcomes.map((name) => [name, name]));
for (const key of ["area", "op"]) {
  const names = [...new Set(results.map((item) => item[key]))].filter(Boolean).sort();
  offer(key, names.map((name) => [name, name]));
}
byId("legend").append(...outcomes.map((name) => chip(name)));
byId("latency").append(...timings.map(drawTimings));
for (const part of document.querySelectorAll("section, form, h1 + p")) {
  part.hidden = !(part.id === "latency" ? timings : runs).length;
}
byId("search").addEventListener("input", () => render());
for (const menu of document.querySelectorAll("select")) menu.addEventListener("change", () => render());
byId("filters").addEventListener("reset", () => setTimeout(() => render()));
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("more").addEventListener("click", () => render(shown + 5 * PAGE));
render();
