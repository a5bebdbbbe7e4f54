// Lays the kernels out in layers, draws them, and shows the one that is chosen.
// Text from the user's model reaches the page only as text nodes, never as markup.
"use strict";

const { target, summary, nodes, edges, sources, isCuda } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const isKernel = (node) => "ops" in node;

// In pixels.
const LETTER = 7.25, LINE = 20, PADDING = 8, GAP = 14, LAYER_GAP = 30, MARGIN = 24;
const LETTERS_ACROSS = 38, SHOWN_OPS = 12, STREAM_COLOURS = 4;
// Edges across more layers than this get no track. A training step has one for each layer of the model.
const LONGEST_TRACK = 16;

function make(namespace, tag, attributes, children) {
  const element = document.createElementNS(namespace, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children) element.append(child);
  return element;
}
const html = (tag, attributes, children = []) => make("http://www.w3.org/1999/xhtml", tag, attributes, children);
const svg = (tag, attributes, children = []) => make("http://www.w3.org/2000/svg", tag, attributes, children);

// Layout

const shorten = (text) => (text.length > LETTERS_ACROSS ? text.slice(0, LETTERS_ACROSS - 1) + "\u2026" : text);

/** Sizes a node's box: its name, a chip for each op, and the shape that it stores. */
function measure(node) {
  const ops = (node.ops ?? []).slice(0, SHOWN_OPS).map(shorten);
  if (node.ops?.length > SHOWN_OPS) ops.push(`+${node.ops.length - SHOWN_OPS}`);
  let x = 0, line = 1;
  node.chips = ops.map((text) => {
    const width = text.length * LETTER + PADDING;
    if (x > 0 && x + width > LETTERS_ACROSS * LETTER) [x, line] = [0, line + 1];
    const chip = { text, x, line, width };
    x += width + PADDING / 2;
    return chip;
  });
  node.title = shorten(node.name);
  node.shape = shorten(node.results.join(", "));
  node.lines = ops.length ? line + 2 : 2;
  const widths = [node.title.length * LETTER, node.shape.length * LETTER, ...node.chips.map((it) => it.x + it.width)];
  node.width = Math.max(...widths) + 2 * PADDING;
  node.height = node.lines * LINE + PADDING;
}

/** Puts each node below all that it reads. Then each that is read moves down to just above its first reader. */
function assignLayers() {
  const inputs = nodes.filter((node) => !isKernel(node) && !node.reads.length);
  const outputs = nodes.filter((node) => !isKernel(node) && node.reads.length);
  const ordered = [...inputs, ...nodes.filter(isKernel), ...outputs];
  for (const node of ordered) {
    node.layer = node.reads.reduce((layer, read) => Math.max(layer, read.layer + 1), 0);
  }
  const layers = [];
  for (const node of ordered.reverse()) {
    const readerLayers = node.readers.map((reader) => reader.layer).sort((a, b) => a - b);
    if (readerLayers.length) node.layer = readerLayers[0] - 1;
    node.lastReaderLayer = readerLayers.findLast((layer) => layer - node.layer <= LONGEST_TRACK) ?? node.layer;
    (layers[node.layer] ??= []).push(node);
  }
  return Array.from(layers, (layer) => (layer ?? []).reverse());
}

/** Gives items the `x` nearest their `wish` at which none overlap, by pooling neighbours that collide. */
function spread(items) {
  const pools = [];
  let left = 0;
  for (const item of items.sort((a, b) => a.wish - b.wish)) {
    item.offset = left + item.width / 2;
    left += item.width + GAP;
    let pool = { count: 1, weight: item.weight, shift: item.wish - item.offset };
    while (pools.length && pools.at(-1).shift > pool.shift) {
      const other = pools.pop(), weight = other.weight + pool.weight;
      const shift = (other.shift * other.weight + pool.shift * pool.weight) / weight;
      pool = { count: other.count + pool.count, weight, shift };
    }
    pools.push(pool);
  }
  let next = 0;
  for (const { count, shift } of pools) {
    for (const item of items.slice(next, (next += count))) item.x = item.offset + shift;
  }
}

/**
 * Places the layers from the top down. A value that is read further down passes the layers between on
 * one track, which all its readers share; `trail` holds where it is in each layer from its own on.
 */
function place(layers) {
  const bands = [];
  let y = MARGIN, passing = [], left = 0, right = 0;
  layers.forEach((layer, number) => {
    passing = passing.filter((node) => node.lastReaderLayer > number);
    const tracks = passing.map((node) => ({ node, width: 0, weight: 0.001, wish: node.trail.at(-1) + 0.01 }));
    for (const node of layer) {
      const above = node.reads.filter((read) => read.layer === number - 1);
      node.wish = above.reduce((sum, read) => sum + read.x, 0) / (above.length || 1);
      // Else a long chain would wander off to one side.
      if (layer.length === 1) node.wish = 0;
      node.weight = above.length ? 1 : 0.01;
    }
    const items = [...layer, ...tracks];
    spread(items);
    left = Math.min(left, (items[0]?.x ?? 0) - (items[0]?.width ?? 0) / 2);
    right = Math.max(right, (items.at(-1)?.x ?? 0) + (items.at(-1)?.width ?? 0) / 2);
    for (const track of tracks) track.node.trail.push(track.x);
    const height = layer.reduce((most, node) => Math.max(most, node.height), 0);
    for (const node of layer) Object.assign(node, { y, trail: [node.x] });
    bands.push({ top: y, bottom: y + height });
    passing = passing.concat(layer);
    y += height + LAYER_GAP;
  });
  return { bands, left: left - MARGIN, width: right - left + 2 * MARGIN, height: y };
}

// Drawing

/** The lines from a node to these readers. One that is too far for a track is whole, or else two stubs. */
function route(node, allReaders, isWhole) {
  const isFar = (reader) => reader.layer > node.lastReaderLayer;
  const readers = allReaders.filter((reader) => !isFar(reader));
  const side = (end) => `${Math.round(end.x + end.width / 2)} ${end.y + end.height / 2}`;
  const aside = (reader) => Math.round(Math.max(node.x + node.width / 2, reader.x + reader.width / 2) + MARGIN - 4);
  const far = allReaders.filter(isFar).map((reader) =>
    isWhole
      ? `M${side(node)}H${aside(reader)}V${reader.y + reader.height / 2}L${side(reader)}`
      : `M${side(node)}h8v12M${side(reader)}h8v-12`,
  );
  if (!readers.length) return far.join("");
  const curve = (layer, to) => {
    const from = Math.round(node.trail[layer - node.layer]), y = bands[layer].bottom, middle = y + LAYER_GAP / 2;
    return `M${from} ${y}C${from} ${middle} ${Math.round(to)} ${middle} ${Math.round(to)} ${y + LAYER_GAP}`;
  };
  const last = readers.reduce((layer, reader) => Math.max(layer, reader.layer), 0);
  let path = `M${Math.round(node.x)} ${node.y + node.height}V${bands[node.layer].bottom}`;
  for (let layer = node.layer; layer + 1 < last; layer++) {
    const [from, to] = [0, 1].map((step) => Math.round(node.trail[layer + step - node.layer]));
    path += `${from === to ? "" : curve(layer, to)}V${bands[layer + 1].bottom}`;
  }
  return path + readers.map((reader) => curve(reader.layer - 1, reader.x)).join("") + far.join("");
}

function draw(node) {
  const text = (name, x, line, content) => svg("text", { class: name, x: PADDING + x, y: (line + 0.9) * LINE }, [content]);
  const chips = node.chips.flatMap(({ text: op, x, line, width }) => [
    svg("rect", { class: "op", x: PADDING + x, y: line * LINE + 5, width, height: LINE - 3, rx: 3 }),
    text("", x + PADDING / 2, line, op),
  ]);
  const classes = isKernel(node) ? `stream${node.stream % STREAM_COLOURS} ${node.loopDepth ? "looped" : ""}` : "";
  const transform = `translate(${Math.round(node.x - node.width / 2)} ${node.y})`;
  node.element = svg("g", { class: `node ${classes}`, transform, tabindex: 0, role: "button" }, [
    svg("rect", { class: "box", width: node.width, height: node.height, rx: isKernel(node) ? 6 : 18 }),
    text("name", 0, 0, node.title),
    ...chips,
    text("shape", 0, node.lines - 1, node.shape),
  ]);
  node.element.addEventListener("click", () => choose(node));
  node.element.addEventListener("keydown", (event) => event.key === "Enter" && choose(node));
  return node.element;
}

const definitions = (pairs) => pairs.flatMap(([label, content]) => [html("dt", {}, [label]), html("dd", {}, [content].flat())]);

// Choosing, finding and zooming

let chosen, matches = [], scale = 1;

function choose(node) {
  chosen?.element.classList.remove("chosen");
  (chosen = node).element.classList.add("chosen");
  near.setAttribute("d", node.reads.map((read) => route(read, [node], true)).join("") + route(node, node.readers, true));
  if (isKernel(node)) history.replaceState(null, "", `#${node.name}`);

  const link = (other) => {
    const element = html("a", { href: "#" }, [other.name]);
    element.addEventListener("click", (event) => (event.preventDefault(), visit(other)));
    return element;
  };
  const facts = isKernel(node)
    ? [["ops", node.places.join("\n") || "a copy"], ["stream", String(node.stream)], ...node.facts]
    : [["type", node.results]];
  facts.push(["reads", node.reads.map(link)], ["read by", node.readers.map(link)]);
  const note = isCuda ? [] : [html("p", { class: "note" }, ["The CPU runs no generated code. On a GPU this kernel is:"])];
  const code = node.source == null ? [] : [...note, html("pre", {}, [sources[node.source]])];
  const listed = html("dl", {}, definitions(facts.filter(([, content]) => content.length)));
  byId("details").replaceChildren(html("h2", {}, [node.name]), listed, ...code);
}

function visit(node) {
  choose(node);
  node.element.scrollIntoView({ block: "center", inline: "center" });
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  matches = nodes.filter((node) => {
    const text = [node.name, ...(node.places ?? []), ...node.results].join("\n").toLowerCase();
    const isFound = words.every((word) => text.includes(word));
    node.element.classList.toggle("dimmed", !isFound);
    return isFound;
  });
  byId("found").textContent = words.length ? `${matches.length} found; Enter goes to the next` : "";
  if (words.length && matches.length) visit(matches[0]);
}

function zoom(factor) {
  const view = byId("view"), before = scale;
  const [x, y] = [view.scrollLeft + view.clientWidth / 2, view.scrollTop + view.clientHeight / 2];
  scale = Math.min(2, Math.max(0.02, scale * factor));
  Object.assign(byId("graph").style, { width: `${width * scale}px`, height: `${height * scale}px` });
  view.scrollTo((x * scale) / before - view.clientWidth / 2, (y * scale) / before - view.clientHeight / 2);
}

// The page

for (const node of nodes) measure(Object.assign(node, { reads: [], readers: [] }));
for (const [from, to] of edges) {
  nodes[from].readers.push(nodes[to]);
  nodes[to].reads.push(nodes[from]);
}
const { bands, left, width, height } = place(assignLayers());
const near = svg("path", { class: "edge near" });
const lines = nodes.filter((node) => node.readers.length).map((node) => svg("path", { class: "edge", d: route(node, node.readers, false) }));
byId("graph").setAttribute("viewBox", `${left} 0 ${width} ${height}`);
byId("graph").append(svg("g", {}, lines), near, svg("g", {}, nodes.map(draw)));
zoom(1);

const kernels = nodes.filter(isKernel);
document.title = byId("title").textContent = `${kernels.length} kernel${kernels.length === 1 ? "" : "s"} for ${target}`;
for (const stream of [...new Set(kernels.map((kernel) => kernel.stream))].sort((a, b) => a - b)) {
  byId("streams").append(html("span", { class: `stream${stream % STREAM_COLOURS}` }, [`stream ${stream}`]));
}
byId("summary").append(...definitions(summary));
byId("search").addEventListener("input", search);
byId("search").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && matches.length) visit(matches[(matches.indexOf(chosen) + 1) % matches.length]);
});
byId("smaller").addEventListener("click", () => zoom(1 / 1.5));
byId("larger").addEventListener("click", () => zoom(1.5));
const first = kernels.find((kernel) => `#${kernel.name}` === location.hash) ?? kernels[0];
if (first) visit(first);
