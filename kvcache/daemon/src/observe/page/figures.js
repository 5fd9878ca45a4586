// Draws the daemon's own figures: its tiers, speeds, latencies, models and engines.

import { byId, element, fill, update, write } from "./dom.js";
import { NONE, UNKNOWN, bytes, count, counted, percent, speed, time } from "./format.js";

const MINUTE_MS = 60_000;
const TIERS = { hbm: "HBM", dram: "DRAM", disk: "Disk", remote: "Remote" };
const OPERATIONS = ["lookup", "load", "store", "disk_read", "remote_read"];

let samples = [];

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

function timeSaved({ saved_seconds: seconds, unestimated_tokens: unestimated }) {
  if (!unestimated) return time(seconds);
  return seconds === 0 ? UNKNOWN : `at least ${time(seconds)}`;
}

function drawTotals(now, previous) {
  const { status } = now;
  write({
    about: `${status.version}, up ${time(status.uptime_seconds)}`,
    "hit-rate": percent(status.hit_blocks, status.looked_up_blocks),
    hits: `${count(status.hit_blocks)} of ${count(status.looked_up_blocks)} blocks`,
    saved: timeSaved(status),
    "loaded-tokens": `${counted(status.loaded_tokens, "token")} loaded`,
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
  const { tiers, recent, looked_up_blocks: asked } = now.status;
  const names = Object.keys(TIERS).filter((name) => tiers[name]);
  const row = (name) => {
    const { used_bytes: used, capacity_bytes: capacity, hit_blocks: hits, location } = tiers[name];
    const bar = element("progress", { max: capacity || 1, value: used, ariaLabel: "Fill" });
    const fresh = hits - (oldest.status.tiers[name]?.hit_blocks ?? 0);
    const shares = [
      percent(recent.tiers[name] ?? 0, recent.prompt_tokens, UNKNOWN),
      percent(hits, asked),
      percent(fresh, asked - oldest.status.looked_up_blocks),
    ];
    const ratio = tiers[name].compression_ratio;
    const note = ratio > 1 ? `${location}, compressed ${ratio.toFixed(2)}×` : location;
    return [
      [TIERS[name], element("small", {}, note)],
      capacity ? [bar, percent(used, capacity)] : NONE,
      capacity ? `${bytes(used)} of ${bytes(capacity)}` : NONE,
      // HBM's hits count as DRAM's.
      ...(name === "hbm" ? shares.map(() => NONE) : shares),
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

export function drawFigures(status) {
  const now = { status, at: performance.now() };
  // A new daemon's totals may start again.
  const isComparable = ({ status: old, at }) =>
    now.at - at <= MINUTE_MS && old.started_at === status.started_at;
  samples = [...samples.filter(isComparable), now];
  drawTotals(now, samples.at(-2));
  drawTiers(now, samples.at(-2), samples[0]);
  drawBandwidth(samples);
  drawLatencies(status, samples[0].status);
  drawUsers(status);
}
