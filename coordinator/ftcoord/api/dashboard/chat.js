// The conversation: its turns, its scrolling, and the field to write in.

const RAW_TOKENS = 256; // the default limit when continuing a text, which may never end by itself
const GLIDE_MS = 2000;
const log = $("#log");
const field = $("#prompt");

let turns = [];
/** The turn that is being answered, and what aborts that. */
let running = null;
/** Whether the log keeps its end in view. Scrolling up ends that, and scrolling back resumes it. */
let following = true;
let lastScrollTop = 0;
/** Until when a smooth scroll up may go on. A jump to the end does not stop it. */
let glidesUntil = 0;

const isRaw = () => $("#mode").value === "text" || !samples.at(-1)?.has_chat_template;

function drawTurn(item, turn) {
  const live = turn === running?.turn;
  const text = $(".text", item);
  const forgotten = turn.forgets === 1 ? "turn was" : `${turn.forgets} turns were`;
  item.classList.toggle("live", live);
  item.classList.toggle("raw", turn.raw);
  write($(".dropped", item), turn.forgets ? `The context was full, so the oldest ${forgotten} dropped.` : "");
  write($(".question", item), turn.prompt);
  $("details", item).hidden = !turn.reasoning;
  write($("summary", item), live && !turn.text ? "Thinking…" : "Reasoning");
  write($(".reasoning", item), turn.reasoning);
  if (!turn.raw) drawMarkdown(text, turn.text);
  else if (text.textContent !== turn.text) text.append(turn.text.slice(text.textContent.length));
  write($(".outcome", item), live ? "" : turn.outcome, turn.tone);
  write($(".figures", item), turn.figures ?? "");
  $(".copy", item).hidden = !turn.text;
  $(".copy", item).onclick = (event) => copy(turn.text, event.target);
  $(".retry", item).hidden = turn !== turns.at(-1);
  $(".retry", item).onclick = retry;
}

function drawChat() {
  noteScroll();
  fill($("#turns"), "#turn", turns, drawTurn);
  $("#welcome").hidden = turns.length > 0;
  if (!running && document.activeElement === $("#stop")) field.focus();
  $("#stop").hidden = !running;
  $("#send").ariaDisabled = log.ariaBusy = String(Boolean(running));
  if (following) scrollToEnd();
}

function drawGrowth() {
  if (!running) return;
  noteScroll();
  drawTurn($("#turns").lastElementChild, running.turn);
  if (following) scrollToEnd();
}

function scrollToEnd() {
  log.scrollTop = log.scrollHeight;
  lastScrollTop = log.scrollTop;
  follow(true);
}

function follow(on) {
  following = on;
  $("#latest").hidden = on;
}

function noteScroll() {
  const moved = log.scrollTop - lastScrollTop;
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 2;
  if (moved < 0 && following && performance.now() < glidesUntil) return scrollToEnd();
  if (moved < 0 && !atEnd) follow(false);
  if (moved > 0 && atEnd) follow(true);
  lastScrollTop = log.scrollTop;
}

/** A smooth scroll starts slowly, and the next token would undo it before it showed. */
function meanToScrollUp() {
  glidesUntil = performance.now() + GLIDE_MS;
  if (log.scrollTop > 0) follow(false);
}

function fitChatTo(status) {
  const rawTokens = Math.min(RAW_TOKENS, Math.ceil(status.max_context / 4));
  $("#mode-setting").hidden = !status.has_chat_template;
  $("#system-setting").hidden = isRaw();
  $("#limit").placeholder = isRaw() ? rawTokens : "No limit";
  field.placeholder = isRaw() ? "A text for the model to continue" : "Message the model";
  write($("#welcome b"), isRaw() ? "Give the model a text to continue" : "Ask the model anything");
}

function settings() {
  const number = (input) => (input.value === "" ? undefined : input.valueAsNumber);
  return {
    system: $("#system").value.trim(),
    temperature: number($("#temperature")),
    max_tokens: number($("#limit")) ?? (Number($("#limit").placeholder) || undefined),
  };
}

function settingsAreValid() {
  if ($("#settings").checkValidity()) return true;
  showSettings(true);
  return $("#settings").reportValidity();
}

function showSettings(open) {
  $("#settings").hidden = !open;
  $("#toggle-settings").ariaExpanded = String(open);
}

/** The conversation, the settings and the unsent message outlive a reload. */
function save() {
  const values = [field, ...$("#settings").elements].map(({ id, value }) => [id, value]);
  sessionStorage.setItem("chat", JSON.stringify({ turns, values }));
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem("chat"));
  turns = saved?.turns ?? [];
  for (const [id, value] of saved?.values ?? []) $(`#${id}`).value = value;
}

async function ask(prompt, raw) {
  // The outcome stands only if the page is left before the answer ends.
  const outcome = "The page was reloaded, so the answer is incomplete.";
  const turn = { prompt, raw, text: "", reasoning: "", forgets: 0, outcome, tone: "warn" };
  const [earlier, controller] = [turns, new AbortController()];
  turns = [...earlier, turn];
  running = { turn, controller };
  drawChat();
  scrollToEnd();
  let frame;
  await answer(turn, earlier, settings(), controller.signal, () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(drawGrowth);
  });
  if (running?.turn === turn) running = null;
  if (turn.tooLong && !field.value) setField(prompt);
  drawChat();
}

function send() {
  if (running || !field.value.trim() || !settingsAreValid()) return;
  ask(isRaw() ? field.value : field.value.trimEnd(), isRaw());
  setField("");
}

function retry() {
  if (running || !settingsAreValid()) return;
  const { prompt, raw } = turns.pop();
  $("#turns").lastElementChild.remove();
  ask(prompt, raw);
  log.focus();
}

function stop() {
  running?.controller.abort();
}

function setField(text) {
  field.value = text;
  fitField();
}

function fitField() {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

$("#send").addEventListener("click", send);
$("#stop").addEventListener("click", stop);
$("#toggle-settings").addEventListener("click", () => showSettings($("#settings").hidden));
$("#settings").addEventListener("submit", (event) => event.preventDefault());
$("#mode").addEventListener("change", () => fitChatTo(samples.at(-1)));
$("#latest").addEventListener("click", () => {
  scrollToEnd();
  log.focus();
});
$("#new-chat").addEventListener("click", () => {
  stop();
  running = null;
  turns = [];
  drawChat();
  scrollToEnd();
  field.focus();
});

field.addEventListener("input", fitField);
field.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  // A phone's keyboard has no other way to begin a line.
  if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());

log.addEventListener("scroll", noteScroll);
log.addEventListener("pointerdown", () => (glidesUntil = 0));
log.addEventListener("wheel", (event) => event.deltaY < 0 && meanToScrollUp(), { passive: true });
log.addEventListener("keydown", (event) => ["ArrowUp", "PageUp", "Home"].includes(event.key) && meanToScrollUp());
new ResizeObserver(() => following && scrollToEnd()).observe(log);
addEventListener("pagehide", save);

restore();
drawChat();
