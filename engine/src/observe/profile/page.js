"use strict";
// Names come from the model, so they only ever go into text nodes and onto canvases.
const byId = (id) => document.getElementById(id);
const profile = JSON.parse(byId("data").textContent);
const steps = Math.max(profile.steps, 1);

const PALETTE = ["#3b76c4", "#e0832c", "#2f9e77", "#c9528c", "#8362c9", "#b39512", "#2ea3bd", "#cf4f43"];
const OTHER = "#8a919c";
const colours = new Map(profile.operators.map(({ operator }, rank) => [operator, PALETTE[rank]]));
const colourOf = (operator) => colours.get(operator) ?? OTHER;

function scaled(value, base, units, digits = 3) {
  const power = Math.min(Math.floor(Math.log(Math.max(value, 1)) / Math.log(base)), units.length - 1);
  return `${+(value / base ** power).toPrecision(digits)} ${units[power]}`;
}
const duration = (nanos, digits) => scaled(nanos, 1000, ["ns", "µs", "ms", "s"], digits);
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"], 4);
const percent = (time) => `${((100 * time) / Math.max(profile.total, 1)).toFixed(1)}%`;
const rate = (value) => (value > 0 ? value.toFixed(1) : "–");

/** Names in one scope differ at their ends. */
const ending = (name, length) => (name.length > length ? `…${name.slice(1 - length)}` : name);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function showTip(event, text) {
  const tip = Object.assign(byId("tip"), { hidden: !text, textContent: text ?? "" });
  const below = event.clientY + 18;
  const fits = below + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${fits ? below : event.clientY - tip.offsetHeight - 10}px`;
}

function describe(kernel) {
  const nodes = kernel.nodes.slice(0, 12).join("\n") + (kernel.nodes.length > 12 ? "\n…" : "");
  return `${kernel.operator} ${kernel.shapes}\n${nodes}`;
}

// Tables

function timeColumns(rows) {
  const longest = rows.reduce((most, row) => Math.max(most, row.time), 1);
  const bar = (row) => {
    const [colour, end] = [colourOf(row.operator), (100 * row.time) / longest];
    const style = `background: linear-gradient(90deg, ${colour} ${end}%, transparent ${end}%)`;
    return element("span", { className: "bar", style });
  };
  return [
    { heading: "A step", key: (row) => row.time, show: (time) => duration(time / steps) },
    { heading: "Share", show: (_, row) => [percent(row.time), bar(row)] },
  ];
}

const swatch = (operator) => element("span", { className: "swatch", style: `background: ${colourOf(operator)}` });
const OPERATOR = { heading: "Operator", isText: true, key: (row) => row.operator, show: (name) => [swatch(name), name] };
const SPEEDS = [
  { heading: "GFLOP/s", key: (row) => row.flops / Math.max(row.time, 1), show: rate },
  { heading: "GB/s", key: (row) => row.bytes / Math.max(row.time, 1), show: rate },
];

/** Fills a table that sorts by any column with a key. Returns the function that draws it again. */
function table(id, columns, rows, { pick = (all) => all, tip } = {}) {
  const classOf = (column) => (column.isText ? "text" : "");
  const cell = (row, column) => {
    const value = column.key?.(row);
    return element("td", { className: classOf(column) }, ...[column.show?.(value, row) ?? value].flat());
  };
  let sorted;
  const sortBy = (column) => {
    const sign = column.isText ? 1 : -1;
    rows = rows.toSorted((a, b) => sign * ((column.key(a) > column.key(b)) - (column.key(a) < column.key(b))));
    sorted = column;
    draw();
  };
  const heading = (column) => {
    const label = column.key ? element("button", { onclick: () => sortBy(column) }, column.heading) : column.heading;
    const ariaSort = column === sorted ? (column.isText ? "ascending" : "descending") : null;
    return element("th", { className: classOf(column), ariaSort }, label);
  };
  const line = (row) => {
    const hover = { onpointermove: (event) => showTip(event, tip?.(row)), onpointerleave: (event) => showTip(event) };
    return element("tr", hover, ...columns.map((column) => cell(row, column)));
  };
  const draw = () => byId(id).replaceChildren(element("tr", {}, ...columns.map(heading)), ...pick(rows).map(line));
  draw();
  return draw;
}

function kernelTable() {
  let limit = 15;
  const pick = (kernels) => {
    const wanted = byId("filter").value.toLowerCase();
    const found = kernels.filter((kernel) => `${kernel.operator} ${kernel.nodes}`.toLowerCase().includes(wanted));
    Object.assign(byId("more"), { hidden: found.length <= limit, textContent: `Show more of ${found.length}` });
    return found.slice(0, limit);
  };
  const named = (name, { nodes }) => ending(name, 46) + (nodes.length > 1 ? ` +${nodes.length - 1}` : "");
  const columns = [
    { heading: "Kernel", isText: true, key: (row) => row.name, show: named },
    OPERATOR,
    { heading: "Result", isText: true, show: (_, row) => row.shapes.match(/-> (\[.*?\])/)?.[1] ?? "" },
    { heading: "Launches", key: (row) => +(row.launches / steps).toPrecision(3) },
    ...timeColumns(profile.kernels),
    ...SPEEDS,
  ];
  const draw = table("kernels", columns, profile.kernels, { pick, tip: describe });
  byId("filter").oninput = draw;
  byId("more").onclick = () => {
    limit *= 4;
    draw();
  };
}

// Charts

/** Round numbers from `from` to `to`, about `count` of them. */
function ticks(from, to, count) {
  const power = 10 ** Math.floor(Math.log10(Math.max((to - from) / count, 1)));
  const gap = power * [1, 2, 5, 10].find((factor) => power * factor * count >= to - from);
  const first = Math.ceil(from / gap);
  return Array.from({ length: Math.floor(to / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

/**
 * Draws boxes, whose `left` and `right` are in the units of the axis and whose `top` and `bottom`
 * are pixels, with a zoom along that axis. `rows` are the labels at the side, with their heights.
 */
function chart(id, { boxes, height, rows, axisLabel }) {
  const [canvas, MARGIN, AXIS] = [byId(id), 104, 24];
  const context = canvas.getContext("2d");
  const end = boxes.reduce((most, box) => Math.max(most, box.right), 1);
  let [from, to, dragStart] = [0, end, null];
  const plotWidth = () => canvas.clientWidth - MARGIN - 1;
  const toPixel = (value) => MARGIN + ((value - from) / (to - from)) * plotWidth();
  const toValue = (pixel) => from + (Math.max(pixel - MARGIN, 0) / plotWidth()) * (to - from);
  const text = (words, x, y, textAlign, fillStyle) =>
    Object.assign(context, { textAlign, fillStyle }).fillText(words, x, y);
  const fill = (fillStyle, globalAlpha, ...rectangle) => {
    Object.assign(context, { fillStyle, globalAlpha }).fillRect(...rectangle);
    context.globalAlpha = 1;
  };

  function drawBox(box) {
    const left = Math.max(toPixel(box.left), MARGIN);
    const [width, tall] = [Math.min(toPixel(box.right), canvas.clientWidth) - left, box.bottom - box.top];
    const gap = (extent) => (extent > 4 ? 1 : 0);
    fill(box.colour, box.alpha ?? 1, left, box.top, Math.max(width - gap(width), 0.4), Math.max(tall - gap(tall), 0.6));
    const label = tall > 15 && box.labels.find((words) => width > 20 && context.measureText(words).width < width - 8);
    if (label) text(label, left + 4, box.top + tall / 2, "left", "#fff");
  }

  function draw(selection) {
    canvas.style.height = `${height + AXIS}px`;
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, (height + AXIS) * devicePixelRatio];
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    const faint = getComputedStyle(document.querySelector(".hint")).color;
    for (const value of ticks(from, to, plotWidth() / 90)) {
      const x = toPixel(value);
      fill(faint, 0.2, x, 0, 1, height + 4);
      text(axisLabel(value), x, height + 15, x > canvas.clientWidth - 36 ? "right" : "center", faint);
    }
    rows.forEach(([label, y]) => text(label, MARGIN - 8, Math.max(y, 6), "right", faint));
    boxes.filter((box) => box.right > from && box.left < to).forEach(drawBox);
    if (selection) fill(faint, 0.3, selection[0], 0, selection[1] - selection[0], height);
  }

  function zoom(range) {
    [from, to] = range;
    draw();
  }

  canvas.onpointerdown = (event) => {
    dragStart = event.offsetX;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (dragStart !== null) return draw([dragStart, event.offsetX]);
    const [x, y] = [event.offsetX, event.offsetY];
    const isUnder = (box) => toPixel(box.left) - 0.5 <= x && x <= toPixel(box.right) + 0.5 && box.top - 0.5 <= y && y <= box.bottom;
    showTip(event, x >= MARGIN ? boxes.findLast(isUnder)?.tip() : null);
  };
  canvas.onpointerup = (event) => {
    const range = [dragStart ?? event.offsetX, event.offsetX].map(toValue).sort((a, b) => a - b);
    dragStart = null;
    zoom(range[1] - range[0] > Math.max((to - from) / 200, 1) ? range : [from, to]);
  };
  canvas.onpointerleave = (event) => showTip(event);
  canvas.ondblclick = () => zoom([0, end]);
  addEventListener("resize", () => draw());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => draw());
  draw();
}

/** One lane for the stages, one for each operator that has a colour, and one for the rest. */
function timeline() {
  const LANE = 26;
  const lanes = profile.operators.slice(0, PALETTE.length).map(({ operator }) => operator);
  const laneOf = (kernel) => 1 + (lanes.includes(kernel.operator) ? lanes.indexOf(kernel.operator) : lanes.length);
  const origin = profile.spans.reduce((least, span) => Math.min(least, span.start), Infinity);
  const boxes = profile.spans.map(({ stage, kernel: position, start, length }) => {
    const kernel = profile.kernels[position];
    const top = LANE * (kernel ? laneOf(kernel) : 0);
    const place = { left: start - origin, right: start - origin + length, top, bottom: top + LANE - 3 };
    const name = kernel?.name ?? profile.stages[stage].name;
    const tip = () => `${name}: ${duration(length)}${kernel ? `\n${describe(kernel)}` : ""}`;
    const stageColour = name === "Launch" ? "#7b838f" : "#4b5563";
    return { ...place, colour: kernel ? colourOf(kernel.operator) : stageColour, labels: [name, ending(name, 36), ending(name, 14)], tip };
  });
  const names = ["Stages", ...lanes, ...(profile.operators.length > lanes.length ? ["Other"] : [])];
  const rows = names.map((name, lane) => [name, LANE * lane + LANE / 2 - 1]);
  chart("timeline", { boxes, height: LANE * names.length, rows, axisLabel: (time) => duration(time, 6) });
}

const arenaBytes = profile.arena.reduce((most, block) => Math.max(most, block.offset + block.bytes), 0);

function arena() {
  const HEIGHT = 340;
  const toY = (offset) => HEIGHT * (1 - offset / Math.max(arenaBytes, 1));
  const boxes = profile.arena.map(({ name, operator, is_workspace: isWorkspace, offset, bytes, first, last }) => ({
    left: first,
    right: last + 1,
    top: toY(offset + bytes),
    bottom: toY(offset),
    colour: colourOf(operator),
    alpha: isWorkspace ? 0.35 : 1,
    labels: isWorkspace ? [] : [name, ending(name, 24), operator],
    tip: () =>
      `${isWorkspace ? "Workspace of " : ""}${name}\n${operator}, ${size(bytes)} at ${size(offset)}\n` +
      `launches ${first} to ${last}`,
  }));
  const gap = 2 ** Math.ceil(Math.log2(Math.max(arenaBytes / 6, 64)));
  const rows = Array.from({ length: Math.floor(arenaBytes / gap) + 1 }, (_, row) => [size(row * gap), toY(row * gap)]);
  chart("arena", { boxes, height: HEIGHT, rows, axisLabel: (launch) => (launch ? `${launch}` : "launch 0") });
}

function figures() {
  const share = (time) => [duration(time / steps), percent(time)];
  const all = {
    "A step": [duration(profile.total / steps), `mean of ${profile.steps}`],
    Compute: share(profile.compute),
    Scheduling: share(profile.scheduling),
    Profiling: share(profile.observing),
    Plans: [`${profile.planHits} hits`, `${profile.planMisses} misses`],
    Arena: [size(arenaBytes), ""],
  };
  const figure = ([name, [value, note]]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value, element("small", {}, note)));
  byId("figures").append(...Object.entries(all).map(figure));
}

byId("title").textContent = profile.title;
document.title = `${profile.title} – ${document.title}`;
figures();
const kernelCount = { heading: "Kernels", key: (row) => row.kernels };
table("operators", [OPERATOR, kernelCount, ...timeColumns(profile.operators), ...SPEEDS], profile.operators);
const stageName = { heading: "Stage", isText: true, show: (_, row) => row.name };
table("stages", [stageName, { heading: "Fired", key: (row) => row.fired }, ...timeColumns(profile.stages)], profile.stages);
kernelTable();
timeline();
arena();
