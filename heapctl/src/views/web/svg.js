// Zooms and searches a flame graph. Without it, the picture is still whole.
(() => {
  const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
  const [group, search, status] = ["frames", "search", "status"].map(byId);
  const [left, width, charWidth] = [group.dataset.left, group.dataset.width, group.dataset.char].map(Number);
  const frames = Array.from(/** @type {HTMLCollectionOf<SVGGElement>} */ (group.children), (element) => {
    const [title, box, label] = element.children;
    const { start, share, name = "" } = element.dataset;
    const [y, fill] = [Number(box.getAttribute("y")), box.getAttribute("fill") ?? ""];
    return { element, title, box, label, name, y, fill, start: Number(start), share: Number(share) };
  });
  /** Shares are rounded. */
  const SLACK = 1e-7;

  /** @param {typeof frames[0]} root */
  function zoom(root) {
    for (const { element, box, label, name, y, start, share } of frames) {
      const from = Math.max(start, root.start);
      const overlap = Math.min(start + share, root.start + root.share) - from;
      element.style.display = overlap > SLACK ? "" : "none";
      if (overlap <= SLACK) continue;
      element.style.opacity = y > root.y ? "0.5" : "";
      const [x, span] = [left + ((from - root.start) / root.share) * width, (overlap / root.share) * width];
      const room = Math.floor((span - 6) / charWidth);
      box.setAttribute("x", `${x}`);
      box.setAttribute("width", `${span}`);
      label.setAttribute("x", `${x + 3}`);
      label.textContent = room < 3 ? "" : name.length <= room ? name : `${name.slice(0, room - 1)}…`;
    }
  }

  /** @param {string} text */
  function find(text) {
    let [share, end] = [0, 0];
    for (const frame of frames) {
      const matches = text !== "" && frame.name.toLowerCase().includes(text.toLowerCase());
      frame.box.setAttribute("fill", matches ? "#e2a1f0" : frame.fill);
      if (matches && frame.start >= end - SLACK) [share, end] = [share + frame.share, frame.start + frame.share];
    }
    search.textContent = text === "" ? "Search" : `${text}: ${(100 * share).toFixed(1)}% of the width`;
  }

  for (const frame of frames) {
    frame.element.onclick = () => zoom(frame);
    frame.element.onmouseover = () => (status.textContent = frame.title.textContent);
  }
  search.onclick = () => find(prompt("Part of a function's name") ?? "");
  find("");
  status.textContent = "Click a frame to zoom in, and the lowest to zoom out.";
})();
