// Polls ClusterStatus, draws it, and says when what is drawn is out of date.

const POLL_MS = 500;
const GIVE_UP_MS = 15_000; // on one poll

const kvShare = (holder) => holder.kv_blocks_used / (holder.kv_blocks_total || 1);

function drawFigures(status) {
  write($("#rate"), orDash(status.rate, status.rate < 10 ? short : whole));
  write($("#running"), whole(status.running));
  write($("#queued"), `${count(status.queued, "request")} queued`);
  write($("#kv-share"), percent(kvShare(status)));
  write($("#kv-blocks"), `${whole(status.kv_blocks_used)} of ${count(status.kv_blocks_total, "block")}`);
  write($("#generated"), compact(status.tokens_generated));
  write($("#failovers"), whole(status.failovers));
  write($("#spare-count"), count(status.workers.filter(isSpare).length, "spare worker"));
}

function drawHealth(label, tone, reason, { stale = false, command = "" } = {}) {
  write($("#health"), label, tone);
  write($("#reason"), reason, tone);
  write($("#join code"), command);
  $("#notice").hidden = !reason;
  $("#join").hidden = !command;
  $("#cluster").classList.toggle("stale", stale);
}

/** The command that joins a worker gets a box of its own, so the reason need not spell it. */
function drawNotReady({ reason, workers, join_command }) {
  const loading = workers.some((worker) => stateOf(worker) === "loading");
  const command = loading ? "" : join_command;
  const clauses = reason.split("; ").filter((clause, index) => !(index && command && clause.includes(command)));
  drawHealth("Not ready", "warn", `Not ready: ${clauses.join("; ")}`, { command });
}

function draw(status) {
  document.title = `${status.model} · ftcluster`;
  write($("#model"), status.model);
  if (status.ready) drawHealth("Ready", "good", "");
  else drawNotReady(status);
  drawFigures(status);
  drawPipelines(status);
  fill($("#events"), "#event", status.events.toReversed(), (item, event) => {
    write($("time", item), timeOfDay(new Date(1000 * event.unix_time_s)));
    write($("span", item), event.text);
  });
  $("main").hidden = false;
  fitChatTo(status);
}

function drawStale(label, tone, trouble) {
  const last = samples.at(-1);
  const since = last ? ` The figures are stale: they are from ${timeOfDay(last.date)}.` : "";
  drawHealth(label, tone, trouble + since, { stale: true });
}

function askForKey() {
  drawHealth("Locked", "", "");
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#refused").hidden = !sessionStorage.getItem("key");
  sessionStorage.removeItem("key");
  $("#key").focus();
}

/** `missed` says that the poll before this one failed. */
async function poll(missed) {
  const slow = () => missed || drawStale("Slow", "warn", "The coordinator is slow to answer.");
  const timer = setTimeout(slow, 1000 * STALE_S);
  const response = await call("dashboard/status", { signal: AbortSignal.timeout(GIVE_UP_MS) }).catch(() => null);
  const status = response?.ok && (await response.json().catch(() => null));
  clearTimeout(timer);
  if (response?.status === 401) return askForKey();
  setTimeout(poll, POLL_MS, !status);
  if (!status) return drawStale("Unreachable", "bad", "The coordinator does not answer. Still trying.");
  status.date = new Date();
  record(status, missed);
  draw(status);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("#key").value.trim());
  $("#login").reset();
  $("#login").hidden = true;
  poll(true);
});

$("#join button").addEventListener("click", (event) => copy($("#join code").textContent, event.target));

setInterval(drawChart, POLL_MS); // time goes on in the plot, whether or not statuses come
poll(false);
