"use strict";
// A report's text reaches the page only as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const { outcomes, requirements, columns: scored, groups, runs, cases, texts, timings } =
  JSON.parse(byId("data").textContent);
const FAULTS = outcomes.slice(outcomes.indexOf("wrong"));
const FILTERS = ["search", "backend", "area", "op", "outcome"];
const PAGE = 100, CAUSES = 3;
let shown = PAGE;
let chosenCause = null; // narrows the list of cases, until a filter changes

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

const results = runs.flatMap((run, index) =>
  run.cases.map(([at, outcome, message, traits, violates, dispatched, cause, error, bound]) => {
    const { id, ops, cites } = cases[at];
    return {
      run: index, id, area: id.split("/")[0], ops, cites, outcome, violates, error, bound,
      message: texts[message], traits: texts[traits], dispatched: texts[dispatched], cause: run.causes[cause],
    };
  }));
const byCase = groupBy(results, (item) => item.id);
const count = (items, kinds) => items.filter((item) => kinds.includes(item.outcome)).length;
const chip = (outcome, text = outcome) => make("span", { class: `chip ${outcome}` }, text);
const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const header = (names) => make("thead", {}, make("tr", {}, names.map((name) => make("th", { scope: "col" }, name))));

function cite(verb, numbers) {
  const links = numbers.flatMap((number, index) => [index ? ", " : `${verb} `,
    make("a", { href: `#requirement-${number}`, title: requirements[number]?.[0] ?? "" }, number)]);
  return make("span", {}, links);
}

function choose(filters, cause = null) {
  for (const name of FILTERS) byId(name).value = filters[name] ?? "";
  chosenCause = cause;
  render();
  byId("listing").scrollIntoView();
}

function drawBar({ totals }) {
  const parts = Object.entries(totals).map(([name, n]) => {
    const part = make("span", { class: name, title: `${n} ${name}` });
    part.style.flexGrow = n;
    return part;
  });
  const words = Object.entries(totals).map(([name, n]) => `${n} ${name}`).join(", ") || "no cases";
  return [make("div", { class: "bar", "aria-hidden": true }, parts), make("small", { class: "totals" }, words)];
}

function drawScore([text, counts, share], name) {
  if (!counts) return make("td", { class: "none", "data-name": name }, text);
  const cell = make("td", { class: "share", "data-name": name }, make("b", {}, text), make("small", {}, counts));
  cell.style.setProperty("--share", share ** 3); // most scores lie near the top of the scale
  return cell;
}

function drawGroup({ title, note, members }) {
  const names = runs[members[0]].scores.length ? scored : [];
  const isMixed = new Set(members.map((index) => runs[index].device)).size > 1;
  const rows = members.map((index) => runs[index]).map((run) => make("tr", { class: "run" },
    make("th", { scope: "row" }, run.rank ? make("span", { class: "rank" }, `${run.rank}`) : "",
      make("strong", {}, run.label), isMixed ? make("small", { class: "device" }, `on ${run.device}`) : "",
      run.unranked ? make("small", {}, `Not ranked: ${run.unranked}`) : ""),
    run.scores.map((score, at) => drawScore(score, names[at])),
    make("td", { class: "outcomes" }, drawBar(run))));
  return make("div", { class: "scroll" }, make("table", { class: "scores" },
    make("caption", {}, title, " ", make("small", {}, note)),
    header(["run", ...names, "outcomes"]), make("tbody", {}, rows)));
}

function drawCauses(run, index) {
  const draw = (cause) => make("li", {},
    make("button", { click: () => choose({}, cause) },
      make("b", {}, `${cause.count}`), make("span", {}, cause.title)),
    make("small", {}, chip(cause.outcome, cause.traits), cite(", violates", cause.violates),
      make("br", {}), `such as ${cause.example}`, cause.select ? ["; select with ", make("code", {}, cause.select)] : ""));
  const list = make("ol", {}, run.causes.slice(0, CAUSES).map(draw));
  const more = make("button", { type: "button", click: () => {
    list.append(...run.causes.slice(CAUSES).map(draw));
    more.remove();
  } }, `Show ${run.causes.length - CAUSES} more`);
  const failures = run.causes.reduce((sum, cause) => sum + cause.count, 0);
  const total = failures ? `${counted(failures, "failure")}, ${counted(run.causes.length, "cause")}` : "no failures";
  return make("article", {}, make("h3", {}, runs[index].label, " ", make("small", {}, total)),
    list, run.causes.length > CAUSES ? more : "");
}

function drawSupport({ label, support: { dtypes, rows, total } }, index) {
  const drawRow = ({ op, models, states }) => make("tr", {},
    make("th", { scope: "row" }, make("button", { click: () => choose({ op, backend: index }) }, op)),
    make("td", { title: models.join("\n") }, `${models.length}`),
    states.map((state) => make("td", {}, outcomes.includes(state) || state === "ok" || state === "partly"
      ? chip(state) : make("span", { class: "none" }, state))));
  const body = make("div", { class: "scroll tall" });
  // Drawn when opened, since eight runs have tens of thousands of cells.
  const toggle = () => body.replaceChildren(
    make("table", {}, header(["op", "models blocked", ...dtypes]), make("tbody", {}, rows.map(drawRow))));
  const blocked = new Set(rows.flatMap((row) => row.models)).size;
  const note = `${rows.length} of ${counted(total, "op")}, which block ${counted(blocked, "model")}`;
  return make("details", { toggle }, make("summary", {}, make("b", {}, label), " ", make("small", {}, note)), body);
}

function fill(id, first, columns, rows) {
  byId(id).replaceChildren(header([first, ...columns.map((index) => runs[index].label)]), make("tbody", {}, rows));
}

function drawAreas() {
  const areas = [...groupBy(results, (item) => item.area)].sort(([a], [b]) => a.localeCompare(b));
  fill("areas", "area", [...runs.keys()], areas.map(([area, members]) =>
    make("tr", {}, make("th", { scope: "row" }, area), runs.map((_, index) => {
      const own = members.filter((item) => item.run === index);
      if (count(own, ["skipped"]) === own.length) {
        return make("td", { class: "none" }, own.length ? "skipped" : "not run");
      }
      const passed = count(own, ["passed"]), faults = count(own, FAULTS);
      const cell = make("td", { class: "share" },
        make("button", { click: () => choose({ area, backend: index }) },
          `${passed}/${own.length}`, faults ? make("span", { class: "faults" }, `✕${faults}`) : ""));
      cell.style.setProperty("--share", passed / own.length);
      return cell;
    }))));
}

function drawPlot(index, items) {
  const [LOW, HIGH, SIZE, LEFT, TOP] = [-9, 1, 210, 44, 8];
  const along = (value) => (Math.min(Math.max(Math.log10(value), LOW), HIGH) - LOW) / (HIGH - LOW);
  const snap = (share) => 3 * Math.round(share * SIZE / 3); // dots that would overlap become one
  const x = (value) => LEFT + snap(along(value));
  const y = (value) => TOP + SIZE - snap(along(value));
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
  const [{ ops, cites }] = members;
  return make("tr", { class: "details" }, make("td", { colspan: width }, make("div", {},
    make("p", {}, cite("Cites", cites), cites.length ? ". " : "", ops.length ? `Runs ${ops.join(", ")}.` : ""),
    members.flatMap((item) => [
      make("div", {}, chip(item.outcome, `${runs[item.run].label}: ${item.traits}`), cite(", violates", item.violates),
        item.bound ? make("small", {}, ` error ${item.error}, bound ${item.bound}.`) : "",
        item.dispatched ? make("small", {}, ` PyTorch ran ${item.dispatched}.`) : ""),
      item.message ? make("pre", {}, item.message) : "",
    ]))));
}

function drawCases(columns, items) {
  const ids = [...new Set(items.map((item) => item.id))].sort();
  fill("cases", "case", columns, ids.slice(0, shown).map((id) => {
    const members = byCase.get(id).filter((item) => columns.includes(item.run));
    const toggle = ({ currentTarget: button }) => {
      const isOpen = button.ariaExpanded === "true";
      button.ariaExpanded = !isOpen;
      if (isOpen) row.nextSibling.remove();
      else row.after(details(members, columns.length + 1));
    };
    const row = make("tr", {},
      make("th", { scope: "row" }, make("button", { click: toggle, "aria-expanded": false }, id)),
      columns.map((index) => {
        const item = members.find((each) => each.run === index);
        return item ? make("td", {}, chip(item.outcome)) : make("td", { class: "none" }, "not run");
      }));
    return row;
  }));
  const cause = chosenCause ? `, for the cause “${chosenCause.title}”` : "";
  byId("count").textContent = ids.length
    ? `${Math.min(shown, ids.length)} of ${ids.length} shown${cause}. An id opens its messages.`
    : "No case matches the filters.";
  byId("more").hidden = shown >= ids.length;
}

function drawTimings({ title, contestants, rows }) {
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
    header(["workload", ...contestants]), make("tbody", {}, body)));
}

// Whether runs differ on a case: in its outcome, its kind of fault or the ops left to PyTorch.
function differs(id) {
  const members = byCase.get(id);
  const left = new Set(members.map((item) => item.dispatched).filter((ops) => ops !== undefined));
  return members.length < runs.length || left.size > 1 || members.some((item) => item.traits !== members[0].traits);
}

function render(rows = PAGE) {
  shown = rows;
  const [search, backend, area, op, outcome] = FILTERS.map((name) => byId(name).value);
  const columns = backend ? [Number(backend)] : [...runs.keys()];
  const wanted = search.trim().toLowerCase();
  const kinds = outcome === "faults" ? FAULTS : outcomes.includes(outcome) ? [outcome] : outcomes;
  drawCases(columns, results.filter((item) => columns.includes(item.run) && kinds.includes(item.outcome)
    && (!chosenCause || item.cause === chosenCause) && (!area || item.area === area)
    && (!op || item.ops.includes(op)) && (outcome !== "differs" || differs(item.id))
    && (!wanted || `${item.id}\n${item.message}`.toLowerCase().includes(wanted))));
}

function refilter() {
  chosenCause = null;
  render();
}

const offer = (name, pairs) => {
  for (const [value, text] of pairs) byId(name).append(make("option", { value }, text));
};
const distinct = (names) => [...new Set(names)].sort().map((name) => [name, name]);
offer("backend", runs.map((run, index) => [index, run.label]));
offer("outcome", outcomes.map((name) => [name, name]));
offer("area", distinct(results.map((item) => item.area)));
offer("op", distinct(cases.flatMap((each) => each.ops)));
byId("groups").append(...groups.map(drawGroup));
byId("legend").append(...outcomes.map((name) => chip(name)));
byId("causes").append(...runs.map(drawCauses));
byId("support").append(...runs.flatMap((run, index) => run.support.total ? drawSupport(run, index) : []));
document.querySelector("#support details")?.toggleAttribute("open");
byId("plots").append(...runs.map((_, index) => drawPlot(index, results)));
byId("latency").append(...timings.map(drawTimings));
byId("requirements").append(header(["requirement", "profile"]), make("tbody", {},
  Object.entries(requirements).map(([number, [title, profile]]) => make("tr", { id: `requirement-${number}` },
    make("th", { scope: "row" }, `${number} ${title}`), make("td", {}, profile)))));
byId("facts").append(...runs.flatMap((run) => [make("dt", {}, run.label), make("dd", {}, run.facts)]));
drawAreas();
for (const part of document.querySelectorAll("section")) {
  part.hidden = !({ latency: timings, support: part.querySelectorAll("details") }[part.id] ?? runs).length;
}
byId("search").addEventListener("input", refilter);
for (const menu of document.querySelectorAll("select")) menu.addEventListener("change", refilter);
byId("filters").addEventListener("reset", () => setTimeout(refilter));
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("more").addEventListener("click", () => render(shown + 5 * PAGE));
byId("outcome").value = count(results, FAULTS) ? "faults" : "";
render();
