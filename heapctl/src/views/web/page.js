// What the report's scripts share.
/* exported byId, make, showBytes */

/** @param {string} id */
function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** Strings become text, never markup. @param {string} tag @param {(Node | string)[]} children */
function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

/** @param {number} bytes */
function showBytes(bytes) {
  const power = Math.floor(Math.log2(Math.max(Math.abs(bytes), 1)) / 10);
  return power === 0 ? `${bytes} B` : `${(bytes / 1024 ** power).toFixed(1)} ${"KMGTPE"[power - 1]}iB`;
}
