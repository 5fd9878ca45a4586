// Turns numbers into text.

export const NONE = "–";
export const UNKNOWN = "unknown";

export const count = (number) => number.toLocaleString("en-US");
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const speed = (rate) => (rate === undefined ? NONE : `${bytes(rate)}/s`);

export function percent(part, whole, otherwise = NONE) {
  return whole > 0 ? `${((100 * part) / whole).toFixed(1)}%` : otherwise;
}

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), 5);
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power];
  return `${+(number / 1024 ** power).toFixed(power ? 2 : 0)} ${unit}`;
}

export function time(seconds) {
  if (seconds === 0) return "0 s";
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [1e-3, "ms"], [1e-6, "µs"]];
  const [size, unit] = units.find(([size]) => Math.abs(seconds) >= size) ?? units.at(-1);
  return `${+(seconds / size).toFixed(1)} ${unit}`;
}

/** It names the day, since a page can stay open for many. */
export function moment(date) {
  const day = date.toLocaleDateString("en-US", { month: "short", day: "numeric" });
  return `${day} at ${date.toLocaleTimeString()}`;
}
