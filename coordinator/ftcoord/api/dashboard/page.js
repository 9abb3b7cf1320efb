// What the other scripts share. Whatever comes from the server reaches the page only as text.

const $ = (selector, root = document) => root.querySelector(selector);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const percent = (share) => `${Math.round(100 * share)}%`;
const count = (n, noun) => `${whole(n)} ${noun}${Number(n) === 1 ? "" : "s"}`;
const size = (n) => (n < 1000 * 2 ** 20 ? `${short(n / 2 ** 20)} MiB` : `${short(n / 2 ** 30)} GiB`);
const timeOfDay = (date) => date.toLocaleTimeString("en-GB");
const facts = (...parts) => parts.filter(Boolean).join(" · ");
const seconds = () => performance.now() / 1000;

/** A figure that is not known is a dash, never a zero. */
const orDash = (value, format) => (value === undefined ? "–" : format(value));

function write(element, text, tone) {
  if (element.textContent !== text) element.textContent = text; // keeps a selection alive
  if (tone !== undefined) element.dataset.tone = tone;
}

const clone = (template) => $(template).content.firstElementChild.cloneNode(true);

/** Gives `list` one copy of a template for each item, reusing those that it has. */
function fill(list, template, items, draw) {
  while (list.children.length > items.length) list.lastElementChild.remove();
  items.forEach((item, index) => draw(list.children[index] ?? list.appendChild(clone(template)), item, index));
}

/** Paths are relative, so the page also works under a proxy's prefix. */
function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers });
}

/** `navigator.clipboard` would do, but a page that comes over plain HTTP has none. */
function copy(text, button) {
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply);
  getSelection().selectAllChildren(button); // Safari copies only when something is selected
  const copied = document.execCommand("copy");
  getSelection().removeAllRanges();
  document.removeEventListener("copy", supply);
  write(button, copied ? "Copied" : "Not copied");
  setTimeout(() => write(button, "Copy"), 1500);
}
