// The last minute's statuses, the rates that follow from them, and their plot.

const CHART_S = 60;
const WINDOW_S = 3; // of a rate. A shorter one would flicker
const STALE_S = 2; // a status that takes longer is late

/** Oldest first. Each status gains its `time` of arrival, its `rate`, and the flags below. */
let samples = [];

/** `missed` says that a poll has failed since the last status. */
function record(status, missed) {
  const before = samples.at(-1);
  status.time = seconds();
  // An outage can begin and end between two polls. The count of failovers still shows it.
  const failedOver = before && Number(status.failovers) > Number(before.failovers);
  const servedOn = ({ epoch }) => before.replicas?.some((replica) => replica.ready && replica.epoch === epoch);
  status.down = !status.ready || (failedOver && !status.replicas?.some(servedOn));
  // No rate reaches back past an outage, since it would spread tokens over a time that had none.
  status.follows = before?.ready && !status.down && !missed;
  status.late = !before || missed || status.time - before.time > STALE_S;
  samples = [...samples.filter((s) => s.time >= status.time - CHART_S), status];
  status.rate = status.ready ? rateOf((s) => s.tokens_generated) : 0;
}

/** How fast a counter grew lately, if it is known over at least `leastS` seconds. */
function rateOf(read, leastS = 0) {
  const now = samples.at(-1);
  let then = now;
  for (const earlier of samples.toReversed().slice(1)) {
    const grew = Number(read(earlier)) <= Number(read(then)); // not so if it is new, or restarted
    if (!then.follows || !grew || now.clock_s - then.clock_s >= WINDOW_S) break;
    if (then.late && then !== now) break;
    then = earlier;
  }
  const span = now.clock_s - then.clock_s;
  return span > leastS ? (read(now) - read(then)) / span : undefined;
}

/** The stretches of samples that a line may join. Between them, nothing is known or served. */
function stretches() {
  const found = [];
  samples.forEach((sample, index) => {
    if (sample.down || sample.rate === undefined) return;
    const last = found.at(-1);
    if (last && last.at(-1) === samples[index - 1] && !sample.late) last.push(sample);
    else found.push([sample]);
  });
  return found;
}

function drawChart() {
  const now = seconds();
  const peak = Math.max(10, ...samples.map((s) => s.rate ?? 0));
  const unit = 10 ** Math.floor(Math.log10(peak));
  const top = unit * [1.5, 2, 3, 4, 6, 8, 10].find((step) => step * unit > peak);
  const x = (sample) => 100 - (100 * (now - sample.time)) / CHART_S;
  const points = (stretch) => stretch.map((s) => `${x(s)} ${100 - (100 * s.rate) / top}`).join("L");
  const lines = stretches();
  const outages = samples.slice(1).map((sample, index) => {
    const start = sample.late ? x(sample) - 0.5 : x(samples[index]);
    return sample.down ? `M${start} 0V100H${x(sample)}V0Z` : "";
  });
  $("#line").setAttribute("d", lines.map((each) => `M${points(each)}h0`).join("")); // h0 draws a lone dot
  $("#area").setAttribute("d", lines.map((each) => `M${x(each[0])} 100L${points(each)}V100Z`).join(""));
  $("#outages").setAttribute("d", outages.join(""));
  $("#outage-key").hidden = !outages.some(Boolean);
  write($("#scale"), compact(top));
  write($("#span"), `${CHART_S} s ago`);
}
