// Draws the report's timeline, and lists what changed in the range that is dragged over.
/* global byId, make, showBytes */

/**
 * @typedef {object} Timeline Times are in seconds.
 * @property {number} start Where the histories begin.
 * @property {number} end
 * @property {number} step
 * @property {[time: number, live: number, mapped: number, resident: number][]} points
 * @property {[time: number, name: string, detail: string][]} events
 * @property {[name: string, history: number[]][]} sites
 */

(() => {
  const [LEFT, RIGHT, TOP, BOTTOM, HEIGHT] = [74, 10, 26, 160, 182];
  const MAX_CHANGES = 6;
  const CURVES = ["live", "mapped", "resident"];
  const chart = byId("timeline");
  /** @type {Timeline} */
  const { start, end, step, points, events, sites } = JSON.parse(byId("timeline-data").textContent ?? "");

  const highest = (/** @type {number} */ column) => Math.max(1, ...points.map((point) => point[column]));
  // Reservations can dwarf everything else, and are then cut off at the top.
  const top = Math.max(highest(1), highest(3), Math.min(highest(2), 2 * highest(3)));
  const width = () => chart.getBoundingClientRect().width - LEFT - RIGHT;
  const x = (/** @type {number} */ time) => LEFT + ((time - start) / (end - start || 1)) * width();
  const y = (/** @type {number} */ bytes) => BOTTOM - Math.min(bytes / top, 1) * (BOTTOM - TOP);
  const pointAt = (/** @type {number} */ time) => points.findLast((point) => point[0] <= time) ?? points[0];
  const signed = (/** @type {number} */ bytes) => (bytes > 0 ? "+" : "") + showBytes(bytes);

  /** @param {MouseEvent} event */
  function timeAt(event) {
    const share = (event.clientX - chart.getBoundingClientRect().left - LEFT) / width();
    return start + Math.min(Math.max(share, 0), 1) * (end - start);
  }

  /** @param {number} time */
  function showTime(time) {
    const [size, unit] = end >= 7200 ? [3600, "h"] : end >= 120 ? [60, "min"] : end >= 1 ? [1, "s"] : [0.001, "ms"];
    return `${(time / size).toFixed(1)} ${unit}`;
  }

  /** @param {string} tag @param {Record<string, string | number>} attributes @param {(Node | string)[]} children */
  function shape(tag, attributes, ...children) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
    element.append(...children);
    return element;
  }

  let selected = { from: start, to: start };

  /** @param {number} from @param {number} to */
  function select(from, to) {
    selected = { from, to };
    const isAll = x(to) - x(from) < 4;
    if (isAll) [from, to] = [start, end];
    selection.setAttribute("x", `${x(from)}`);
    selection.setAttribute("width", `${isAll ? 0 : x(to) - x(from)}`);
    const changed = CURVES.map((name, index) => `${name} ${signed(pointAt(to)[index + 1] - pointAt(from)[index + 1])}`).join(", ");
    byId("range").textContent = isAll ? "Drag over a range to see which lines grew in it." : `From ${showTime(from)} to ${showTime(to)}: ${changed}`;

    /** @type {(history: number[], time: number) => number} */
    const at = (history, time) => history[Math.min(Math.floor((time - start) / step), history.length - 1)] ?? 0;
    const rows = (isAll ? [] : sites)
      .map(([name, history]) => ({ name, before: at(history, from), after: at(history, to) }))
      .filter(({ before, after }) => before !== after)
      .sort((a, b) => Math.abs(b.after - b.before) - Math.abs(a.after - a.before))
      .slice(0, MAX_CHANGES)
      .map(({ name, before, after }) => make("tr", ...[signed(after - before), showBytes(before), showBytes(after), make("code", name)].map((cell) => make("td", cell))));
    const heading = make("tr", ...["Change", "Before", "After", "Call site"].map((text) => make("th", text)));
    byId("changes").replaceChildren(...(rows.length > 0 ? [heading, ...rows] : []));
  }

  const selection = shape("rect", { class: "selection", y: TOP, height: BOTTOM - TOP });
  function draw() {
    const grid = [0, 0.5, 1].flatMap((share) => [
      shape("line", { x1: LEFT, x2: x(end), y1: y(share * top), y2: y(share * top) }),
      shape("text", { x: LEFT - 6, y: y(share * top) + 4, "text-anchor": "end" }, showBytes(Math.round(share * top))),
    ]);
    const ticks = ["start", "middle", "middle", "middle", "end"].map((anchor, quarter) => {
      const time = start + (quarter / 4) * (end - start);
      return shape("text", { x: x(time), y: HEIGHT - 6, "text-anchor": anchor }, showTime(time));
    });
    const curves = CURVES.map((name, index) => {
      const steps = points.map((point) => `H${x(Math.max(point[0], start))}V${y(point[index + 1])}`);
      return shape("path", { class: name, d: `M${LEFT} ${y(points[0][index + 1])}${steps.join("")}` });
    });
    let free = 0;
    const marks = events.flatMap(([time, name, detail]) => {
      const at = x(Math.max(time, start));
      const mark = shape("circle", { cx: at, cy: 18, r: 4 }, shape("title", {}, `${name} at ${showTime(time)}${detail && `: ${detail}`}`));
      const left = Math.min(at - 3.3 * name.length, x(end) + RIGHT - 6.6 * name.length);
      if (left < free) return [mark];
      free = left + 6.6 * name.length + 6;
      return [mark, shape("text", { x: left, y: 10 }, name)];
    });
    chart.replaceChildren(...grid, ...ticks, selection, ...curves.reverse(), ...marks);
    select(selected.from, selected.to);
  }

  /** @type {number | null} */
  let anchor = null;
  chart.onpointerdown = (event) => {
    chart.setPointerCapture(event.pointerId);
    anchor = timeAt(event);
    select(anchor, anchor);
  };
  chart.onpointermove = (event) => {
    const time = timeAt(event);
    byId("reading").textContent = `${showTime(time)}: ${CURVES.map((name, index) => `${showBytes(pointAt(time)[index + 1])} ${name}`).join(", ")}`;
    if (anchor !== null) select(Math.min(anchor, time), Math.max(anchor, time));
  };
  chart.onpointerup = () => (anchor = null);
  window.addEventListener("resize", draw);
  draw();
})();
