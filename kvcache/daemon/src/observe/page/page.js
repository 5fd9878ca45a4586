// Polls the daemon's status and draws it. Names come from clients, so they only become text nodes.

const POLL_MS = 1000;
const PATIENCE_MS = 3000;
const MINUTE_MS = 60_000;
const TIERS = { hbm: "HBM", dram: "DRAM", disk: "Disk", remote: "Remote" };
const OPERATIONS = ["lookup", "load", "store", "disk_read", "remote_read"];
const NONE = "–";

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const percent = (part, whole) => (whole > 0 ? `${((100 * part) / whole).toFixed(1)}%` : NONE);
const speed = (rate) => (rate === undefined ? NONE : `${bytes(rate)}/s`);

function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 5);
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${+(number / 1024 ** power).toFixed(power ? 2 : 0)} ${unit}`;
}

function time(seconds) {
  if (seconds === 0) return "0 s";
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [size, unit] = units.find(([size]) => Math.abs(seconds) >= size) ?? units.at(-1);
  return `${+(seconds / size).toFixed(1)} ${unit}`;
}

/** Interpolates within a bucket, as Prometheus does. It leaves out what `earlier` had counted. */
function percentile(share, { bounds_seconds: bounds, counts }, earlier) {
  const fresh = counts.map((number, bucket) => number - (earlier?.counts[bucket] ?? 0));
  let rank = share * fresh.reduce((sum, number) => sum + number, 0);
  for (const [bucket, number] of fresh.entries()) {
    if (number > 0 && rank <= number) {
      const low = bounds[bucket - 1] ?? 0;
      if (bucket === bounds.length) return `> ${time(low)}`;
      return time(low + ((bounds[bucket] - low) * rank) / number);
    }
    rank -= number;
  }
  return NONE;
}

/** How fast `read` of the status grew between two samples, if both have it. */
function rate(read, from, to) {
  const growth = from && (read(to.status) - read(from.status)) / ((to.at - from.at) / 1000);
  return growth >= 0 ? growth : undefined;
}

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Leaves alone what has not changed, so that a selection lasts and an alert is read out once. */
function update(parent, nodes) {
  nodes.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function write(texts) {
  for (const [id, text] of Object.entries(texts)) update(byId(id), [new Text(text)]);
}

/** A cell is a string, a node, or a list of those. */
function fill(id, rows) {
  const headings = byId(id).parentNode.tHead.rows[0].cells;
  const cell = (content, column) => {
    const node = element("td", { className: headings[column].className }, ...[content].flat());
    node.dataset.heading = headings[column].textContent.trim();
    return node;
  };
  update(byId(id), rows.map((row) => element("tr", {}, ...row.map(cell))));
}

function drawFigures(now, previous) {
  const { status } = now;
  write({
    about: `${status.version}, up ${time(status.uptime_seconds)}`,
    "hit-rate": percent(status.hit_blocks, status.looked_up_blocks),
    hits: `${count(status.hit_blocks)} of ${count(status.looked_up_blocks)} blocks`,
    saved: time(status.saved_seconds),
    "loaded-tokens": `${count(status.loaded_tokens)} tokens loaded`,
    loading: speed(rate((status) => status.loaded_bytes, previous, now)),
    loaded: `${bytes(status.loaded_bytes)} in all`,
    storing: speed(rate((status) => status.stored_bytes, previous, now)),
    stored: `${bytes(status.stored_bytes)} in all`,
    activity:
      `Lookups: ${count(status.lookups)} · Copies in progress: ${status.leases} · ` +
      `Pins: ${status.pins} (${bytes(status.pinned_bytes)}) · ` +
      `Blocks evicted: ${count(status.evicted_blocks)}`,
  });
}

function drawTiers(now, previous, oldest) {
  const { tiers, looked_up_blocks: asked } = now.status;
  const names = Object.keys(TIERS).filter((name) => tiers[name]);
  const row = (name) => {
    const { used_bytes: used, capacity_bytes: capacity, hit_blocks: hits, location } = tiers[name];
    const bar = element("progress", { max: capacity || 1, value: used, ariaLabel: "Fill" });
    const fresh = hits - (oldest.status.tiers[name]?.hit_blocks ?? 0);
    const hitRates = [percent(hits, asked), percent(fresh, asked - oldest.status.looked_up_blocks)];
    return [
      [TIERS[name], element("small", {}, location)],
      capacity ? [bar, percent(used, capacity)] : NONE,
      capacity ? `${bytes(used)} of ${bytes(capacity)}` : NONE,
      // Lookups count HBM's blocks as DRAM's.
      ...(name === "hbm" ? [NONE, NONE] : hitRates),
      speed(rate((status) => status.tiers[name]?.loaded_bytes, previous, now)),
      speed(rate((status) => status.tiers[name]?.stored_bytes, previous, now)),
    ];
  };
  fill("tiers", names.map(row));
  const fault = (name) =>
    element("p", { className: "alert" }, `${TIERS[name]} tier: ${tiers[name].fault}`);
  update(byId("faults"), names.filter((name) => tiers[name].fault).map(fault));
}

function drawBandwidth(samples) {
  const points = (field) =>
    samples.slice(1).map((sample, place) => ({
      x: (MINUTE_MS + sample.at - samples.at(-1).at) / 1000,
      y: rate((status) => status[field], samples[place], sample) ?? 0,
    }));
  const lines = { "load-line": points("loaded_bytes"), "store-line": points("stored_bytes") };
  const peak = Math.max(0, ...Object.values(lines).flat().map(({ y }) => y));
  for (const [id, line] of Object.entries(lines)) {
    const scaled = line.map(({ x, y }) => `${x},${98 - (96 * y) / (peak || 1)}`);
    byId(id).setAttribute("points", scaled.join(" "));
  }
  write({ peak: `Peak: ${speed(peak)}` });
}

function drawLatencies({ latencies }, oldest) {
  const row = (name) => [
    name[0].toUpperCase() + name.slice(1).replace("_", " "),
    count(latencies[name].counts.reduce((sum, number) => sum + number, 0)),
    ...[0.5, 0.9, 0.99].map((share) => percentile(share, latencies[name])),
    percentile(0.99, latencies[name], oldest.latencies[name]),
  ];
  fill("latencies", OPERATIONS.filter((name) => latencies[name]).map(row));
}

function drawUsers({ models, clients }) {
  const modelRow = (model) => [
    model.name,
    element("code", {}, model.namespace.slice(0, 12)),
    count(model.engines),
    bytes(model.used_bytes),
    model.quota_bytes === null ? NONE : bytes(model.quota_bytes),
    count(model.cached_tokens),
    count(model.disk_tokens),
  ];
  fill("models", models.map(modelRow));
  const engines = clients.filter((client) => client.model);
  fill("engines", engines.map(({ name, model, pid }) => [name, model, String(pid || NONE)]));
}

async function fetchStatus() {
  // The URL leaves out any password in the page's address, since `fetch` refuses such a URL.
  const address = new URL("status.json", location.origin + location.pathname);
  const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!reply.ok) throw new Error("refused", { cause: reply.status });
  return reply.json();
}

let samples = [];
let answered;

function draw(status) {
  const now = { status, at: performance.now() };
  // A new daemon's totals start again.
  const isComparable = ({ status: old, at }) =>
    now.at - at <= MINUTE_MS && old.pid === status.pid && old.uptime_seconds <= status.uptime_seconds;
  samples = [...samples.filter(isComparable), now];
  drawFigures(now, samples.at(-2));
  drawTiers(now, samples.at(-2), samples[0]);
  drawBandwidth(samples);
  drawLatencies(status, samples[0].status);
  drawUsers(status);
  document.querySelector("main").hidden = false;
  answered = new Date();
}

function explain({ cause }) {
  const problem = cause === 401 ? "refuses the token: reload the page" : "is not answering";
  const age = answered ? ` These figures are from ${answered.toLocaleTimeString()}.` : "";
  write({ silence: `The daemon ${problem}.${age}` });
}

async function poll() {
  const status = await fetchStatus().catch(explain);
  setTimeout(poll, POLL_MS);
  byId("silence").hidden = Boolean(status);
  if (status) draw(status);
}

poll();
