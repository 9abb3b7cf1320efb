// Draws each replica's stages and workers, and the spares.

const TONES = { serving: "good", loading: "warn", draining: "warn" };
const REPORT_S = 1; // workers report this often

const stateOf = (worker) => worker.state.replace("WORKER_STATE_", "").toLowerCase();
const isSpare = (worker) => worker.stage === undefined;

const workerRate = (worker, counter) =>
  rateOf((status) => status.workers.find(({ name }) => name === worker.name)?.[counter], 2 * REPORT_S);

function drawQuarantine(item, worker) {
  const chip = $(".quarantine", item);
  chip.hidden = !worker.quarantine_s;
  write(chip, chip.hidden ? "" : `quarantined for ${whole(Math.ceil(worker.quarantine_s))} s`);
}

function drawWorker(item, worker) {
  const state = stateOf(worker);
  const loading = state === "loading";
  const share = loading ? worker.load_progress : workerRate(worker, "busy_s");
  const [weights, kv, memory] = [worker.weight_bytes, worker.kv_bytes, worker.memory_bytes].map(Number);
  write($(".name", item), worker.name);
  write($(".state", item), state, TONES[state]);
  write($(".device", item), facts(worker.device, worker.kernels, worker.address));
  write($(".activity", item), loading ? "Loading weights" : "Busy");
  write($(".share", item), orDash(share, (known) => percent(Math.min(1, known))));
  write($(".memory", item), `${size(weights + kv)} of ${size(memory)}`);
  write($(".weight-size", item), `${size(weights)} weights`);
  write($(".kv-size", item), `${size(kv)} KV`);
  drawQuarantine(item, worker);
  $(".load", item).dataset.tone = TONES[state];
  $(".load", item).style.width = `${100 * (share ?? 0)}%`;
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

/** `replica` is given only where there are several. */
function drawReplica(item, workers, layers, replica) {
  const owners = Array.from({ length: layers }, (_, layer) =>
    workers.find((w) => w.first_layer <= layer && layer < w.first_layer + w.layer_count),
  );
  const stages = Object.values(Object.groupBy(workers, (worker) => worker.stage));
  fill($(".layers", item), "#layer", owners, (cell, owner) => cell.style.setProperty("--stage", owner?.stage ?? ""));
  fill($(".stages", item), "#stage", stages, drawStage);
  item.style.setProperty("--stages", stages.length || 1);

  $(".title", item).hidden = !replica;
  if (!replica) return;
  const load = replica.ready && `${whole(replica.running)} running · KV ${percent(kvShare(replica))}`;
  write($(".title h3", item), `Replica ${replica.index}`);
  write($(".title span", item), load || "not ready", load ? "" : "warn");
}

function drawSpare(item, spare) {
  const loading = stateOf(spare) === "loading" && `loading ${percent(spare.load_progress)}`;
  write($("b", item), spare.name);
  write($(".muted", item), facts(spare.device, size(spare.memory_bytes), loading));
  drawQuarantine(item, spare);
}

function drawPipelines(status) {
  const placed = status.workers.filter((worker) => !isSpare(worker));
  const spares = status.workers.filter(isSpare);
  const several = status.replicas?.length > 1;
  const stages = new Set(placed.map((worker) => worker.stage)).size;
  const shape = facts(
    status.layers && count(status.layers, "layer"),
    several ? count(status.replicas.length, "replica") : stages && count(stages, "stage"),
    status.max_context && `context of ${count(status.max_context, "token")}`,
  );
  write($(".pipeline h2"), several ? "Pipelines" : "Pipeline");
  write($("#shape"), shape);
  fill($("#replicas"), "#replica", several ? status.replicas : [undefined], (item, replica) => {
    const workers = placed.filter((worker) => !replica || worker.replica === replica.index);
    drawReplica(item, workers, status.layers, replica);
  });
  fill($("#spares"), "#spare", spares, drawSpare);
  $("#reserve").hidden = !spares.length;
}
