// The Markdown that chat models write most, made of elements and text. HTML and links stay text.

const FENCE = /^(\s*)(`{3,})([^`]*)$/;
const LINE_KINDS = Object.entries({
  blank: /^\s*$/,
  rule: /^(-{3,}|\*{3,})\s*$/,
  heading: /^#{1,6} +/,
  item: /^(\s*)([-*+]|\d{1,9}[.)]) +/,
  quote: /^> ?/,
  table: /^\|/,
  text: /^/,
});
const PREFIXES = Object.fromEntries(LINE_KINDS);
// Code, bold or italics. A star inside a word or between spaces is arithmetic.
const INLINE = /`([^`\n]+)`|(?<![\w*])\*\*(?=\S)(.{1,300}?)(?<=\S)\*\*(?!\*)|(?<![\w*])\*(?=\w)([^*\n]{1,300})(?<=\S)\*(?![\w*])/g;

function element(tag, children, className = "") {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children) made.append(child);
  return made;
}

/** Cuts a text into blocks: runs of lines of one kind. */
function blocksOf(text) {
  const blocks = [];
  let fence = null; // of the code block that is open
  for (const line of text.split(/\r?\n/)) {
    const [marks, last] = [FENCE.exec(line), blocks.at(-1)];
    if (fence && marks && marks[2].length >= fence[2].length && !marks[3].trim()) {
      fence = null;
    } else if (fence) {
      last.lines.push(line.startsWith(fence[1]) ? line.slice(fence[1].length) : line);
    } else if (marks) {
      fence = marks;
      blocks.push({ kind: "code", language: marks[3].trim(), lines: [] });
    } else {
      const [kind] = LINE_KINDS.find(([, pattern]) => pattern.test(line));
      if (kind === last?.kind) last.lines.push(line);
      else blocks.push({ kind, lines: [line] });
    }
  }
  return blocks.filter((block) => block.kind !== "blank");
}

function* inline(text) {
  let end = 0;
  for (const { 0: all, 1: code, 2: bold, 3: italic, index } of text.matchAll(INLINE)) {
    yield text.slice(end, index);
    yield code ? element("code", [code]) : element(bold ? "strong" : "em", inline(bold ?? italic));
    end = index + all.length;
  }
  yield text.slice(end);
}

function codeBlock({ language, lines }) {
  const [block, code] = [clone("#code"), lines.join("\n")];
  write($("span", block), language);
  write($("code", block), code);
  $("button", block).addEventListener("click", (event) => copy(code, event.target));
  return block;
}

/** It keeps the model's own number, so a list that prose interrupts goes on counting. */
function listItem(line) {
  const [prefix, indent, marker] = PREFIXES.item.exec(line);
  const item = element("li", inline(line.slice(prefix.length)));
  item.style.listStyleType = /\d/.test(marker) ? `"${marker} "` : "disc";
  item.style.marginLeft = `${Math.min(indent.length, 12) / 2}em`;
  return item;
}

function table(lines) {
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split("|").map((cell) => cell.trim());
  const rows = lines.filter((line, index) => index !== 1 || /[^\s|:-]/.test(line));
  const row = (line, index) => element("tr", cells(line).map((cell) => element(index ? "td" : "th", inline(cell))));
  return element("div", [element("table", rows.map(row))], "table");
}

function drawBlock(block) {
  const { kind, lines } = block;
  if (kind === "code") return codeBlock(block);
  if (kind === "item") return element("ul", lines.map(listItem));
  if (kind === "table") return table(lines);
  if (kind === "rule") return element("hr", []);
  const text = lines.map((line) => line.replace(PREFIXES[kind], "")).join("\n");
  return element({ heading: "h3", quote: "blockquote", text: "p" }[kind], inline(text));
}

/** Redraws only the blocks that changed, so that a selection in the others outlives a stream. */
function drawMarkdown(container, text) {
  const blocks = blocksOf(text);
  while (container.children.length > blocks.length) container.lastElementChild.remove();
  blocks.forEach((block, index) => {
    const [old, source] = [container.children[index], JSON.stringify(block)];
    if (old?.source === source) return;
    const drawn = Object.assign(drawBlock(block), { source });
    if (old) old.replaceWith(drawn);
    else container.append(drawn);
  });
}
