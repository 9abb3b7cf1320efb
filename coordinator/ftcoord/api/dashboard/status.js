// Draws ClusterStatus. Whatever comes from the server reaches the page only through `write`.

const POLL_MS = 500;
const CHART_S = 60;
const WINDOW_S = 3; // workers report once a second, so a shorter rate would flicker
const TONES = { serving: "good", loading: "warn", draining: "warn" };

const $ = (selector, root = document) => root.querySelector(selector);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const short = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 }).format;
const percent = (share) => `${Math.round(100 * share)}%`;
const count = (n, noun) => `${whole(n)} ${noun}${Number(n) === 1 ? "" : "s"}`;
const size = (n) => (n < 1000 * 2 ** 20 ? `${short(n / 2 ** 20)} MiB` : `${short(n / 2 ** 30)} GiB`);
const stateOf = (worker) => worker.state.replace("WORKER_STATE_", "").toLowerCase();

/** The last minute's statuses, oldest first, each with its `time` and `rate` added. */
let samples = [];

function write(element, text, tone) {
  if (element.textContent !== text) element.textContent = text; // keeps a selection alive
  if (tone !== undefined) element.dataset.tone = tone;
}

/** Gives `list` one copy of a template for each item, reusing those that it has. */
function fill(list, template, items, draw) {
  while (list.children.length > items.length) list.lastElementChild.remove();
  items.forEach((item, index) => {
    const make = () => list.appendChild($(template).content.firstElementChild.cloneNode(true));
    draw(list.children[index] ?? make(), item, index);
  });
}

/** How fast a counter grew lately. It is 0 for a counter that is new, or that restarted. */
function rateOf(read) {
  const now = samples.at(-1);
  const then = samples.find((s) => s.time >= now.time - WINDOW_S && read(s) !== undefined);
  return then === now ? 0 : Math.max(0, (read(now) - read(then)) / (now.time - then.time));
}

const workerRate = (worker, counter) =>
  rateOf((status) => status.workers.find(({ name }) => name === worker.name)?.[counter]);

function drawFigures(status, spares) {
  write($("#rate"), whole(status.rate));
  write($("#running"), whole(status.running));
  write($("#queued"), `${count(status.queued, "request")} queued`);
  write($("#kv-share"), percent(status.kv_blocks_used / (status.kv_blocks_total || 1)));
  write($("#kv-blocks"), `${whole(status.kv_blocks_used)} of ${count(status.kv_blocks_total, "block")}`);
  write($("#generated"), compact(status.tokens_generated));
  write($("#failovers"), whole(status.failovers));
  write($("#spare-count"), `${count(spares.length, "spare")} standing by`);
}

function drawChart() {
  const peak = Math.max(10, ...samples.map((s) => s.rate));
  const unit = 10 ** Math.floor(Math.log10(peak));
  const top = unit * [1.5, 2, 3, 4, 6, 8, 10].find((step) => step * unit > peak);
  const x = (sample) => 100 - (100 * (samples.at(-1).time - sample.time)) / CHART_S;
  const line = samples.map((s) => `${x(s)} ${100 - (100 * s.rate) / top}`).join("L");
  // An outage can begin and end between two polls. The count of failovers still shows it.
  const outages = samples.slice(1).map((now, index) => {
    const before = samples[index];
    const down = !now.ready || now.failovers !== before.failovers;
    return down ? `M${x(before)} 0V100H${x(now)}V0Z` : "";
  });
  $("#line").setAttribute("d", `M${line}`);
  $("#area").setAttribute("d", `M${x(samples[0])} 100L${line}V100Z`);
  $("#outages").setAttribute("d", outages.join(""));
  $("#outage-key").hidden = !outages.some(Boolean);
  write($("#scale"), compact(top));
  write($("#span"), `${CHART_S} s ago`);
}

function drawWorker(item, worker) {
  const state = stateOf(worker);
  const loading = state === "loading";
  const share = loading ? worker.load_progress : Math.min(1, workerRate(worker, "busy_s"));
  const [weights, kv, memory] = [worker.weight_bytes, worker.kv_bytes, worker.memory_bytes].map(Number);
  write($(".name", item), worker.name);
  write($(".chip", item), state, TONES[state]);
  write($(".device", item), [worker.device, worker.kernels, worker.address].join(" · "));
  write($(".activity", item), loading ? "Loading weights" : "Busy");
  write($(".share", item), percent(share));
  write($(".memory", item), `${size(weights + kv)} of ${size(memory)}`);
  write($(".weight-size", item), `${size(weights)} weights`);
  write($(".kv-size", item), `${size(kv)} KV cache`);
  $(".load", item).dataset.tone = TONES[state];
  $(".load", item).style.width = `${100 * share}%`;
  $(".weights", item).style.width = `${(100 * weights) / memory}%`;
  $(".kv", item).style.width = `${(100 * kv) / memory}%`;
}

function drawStage(item, ranks) {
  const [first] = ranks;
  const [start, end] = [first.first_layer, first.first_layer + first.layer_count - 1];
  const hops = workerRate(first, "hops");
  item.style.setProperty("--stage", first.stage);
  write($("h3", item), `Stage ${first.stage}`);
  write($(".range", item), end > start ? `layers ${start}–${end}` : `layer ${start}`);
  write($(".hop span", item), hops ? `${short((1000 * workerRate(first, "hop_s")) / hops)} ms` : "");
  fill($("ul", item), "#worker", ranks, drawWorker);
}

function drawPipeline(status, spares) {
  const placed = status.workers.filter((worker) => !spares.includes(worker));
  const stages = Object.values(Object.groupBy(placed, (worker) => worker.stage));
  const owners = Array.from({ length: status.layers }, (_, layer) =>
    placed.find((w) => w.first_layer <= layer && layer < w.first_layer + w.layer_count),
  );
  const shape = [
    status.layers && count(status.layers, "layer"),
    stages.length && count(stages.length, "stage"),
    status.max_context && `context of ${count(status.max_context, "token")}`,
  ];
  write($("#shape"), shape.filter(Boolean).join(" · "));
  fill($("#layers"), "#layer", owners, (cell, owner) => cell.style.setProperty("--stage", owner?.stage ?? ""));
  fill($("#stages"), "#stage", stages, drawStage);
  fill($("#spares"), "#spare", spares, (item, spare) => {
    write($("b", item), spare.name);
    const loading = stateOf(spare) === "loading" ? ` · loading ${percent(spare.load_progress)}` : "";
    write($("span", item), `${spare.device} · ${size(spare.memory_bytes)}${loading}`);
  });
  $("#reserve").hidden = !spares.length;
}

function drawHealth(label, tone, reason) {
  write($("#health"), label, tone);
  write($("#reason"), reason, tone);
  $("#reason").hidden = !reason;
  $("main").classList.toggle("stale", tone === "bad");
}

function draw(status) {
  status.time = performance.now() / 1000;
  samples = [...samples.filter((s) => s.time >= status.time - CHART_S), status];
  status.rate = rateOf((s) => s.tokens_generated);
  const spares = status.workers.filter((worker) => worker.stage === undefined);

  document.title = `${status.model} · ftcluster`;
  write($("#model"), status.model);
  if (status.ready) drawHealth("Ready", "good", "");
  else drawHealth("Not ready", "warn", status.reason);
  $("#mode").hidden = !status.has_chat_template;
  drawFigures(status, spares);
  drawChart();
  drawPipeline(status, spares);
  fill($("#events"), "#event", status.events.toReversed(), (item, event) => {
    write($("time", item), new Date(1000 * event.unix_time_s).toLocaleTimeString("en-GB"));
    write($("span", item), event.text);
  });
}

/** Paths are relative, so the page also works under a proxy's prefix. */
function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { ...options.headers, ...(key && { authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers });
}

function askForKey() {
  drawHealth("Locked", "", "");
  $("main").hidden = true;
  $("#login").hidden = false;
  $("#refused").hidden = !sessionStorage.getItem("key");
  sessionStorage.removeItem("key");
  $("#key").focus();
}

async function poll() {
  const response = await call("dashboard/status", { signal: AbortSignal.timeout(5000) }).catch(() => null);
  if (response?.status === 401) return askForKey();
  const status = response?.ok && (await response.json().catch(() => null));
  setTimeout(poll, POLL_MS);
  if (!status) return drawHealth("Unreachable", "bad", "The coordinator does not answer. Still trying.");
  $("main").hidden = false;
  draw(status);
}

$("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("#key").value.trim());
  $("#login").reset();
  $("#login").hidden = true;
  poll();
});

poll();
