// Says that the daemon has restarted or been taken over, until the reader dismisses it.

import { byId, element, update } from "./dom.js";
import { moment } from "./format.js";

const EVENTS = {
  restart: ["The daemon restarted", "Its memory was emptied, and its totals were reset."],
  takeover: ["A new daemon took over", "It kept the blocks and totals, but not recent figures."],
};
const KEY = `restarts ${location.pathname}`;

// An outage invites a reload, which must not hide the restart that ends it.
let { daemon, events } = recall() ?? { events: {} };

function recall() {
  try {
    return JSON.parse(sessionStorage.getItem(KEY));
  } catch {
    return null;
  }
}

function remember() {
  try {
    sessionStorage.setItem(KEY, JSON.stringify({ daemon, events }));
  } catch {
    // In a browser that forbids storage, the notice lasts until a reload.
  }
}

function draw() {
  const line = ([kind, { times, at }]) => {
    const [what, effect] = EVENTS[kind];
    const when = `${times > 1 ? `${times} times, last ` : ""}on ${moment(new Date(at * 1000))}`;
    return element("p", {}, `${what} ${when}. ${effect}`);
  };
  const lines = Object.entries(events).map(line);
  byId("news").hidden = lines.length === 0;
  update(byId("restarts"), lines);
}

export function noticeRestart({ started_at: at, took_over: tookOver, lookups }) {
  if (daemon && daemon.at !== at) {
    // If a total fell, then a restart came before the takeover, and no poll saw it.
    const kind = tookOver && lookups >= daemon.lookups ? "takeover" : "restart";
    events[kind] = { times: (events[kind]?.times ?? 0) + 1, at };
  }
  daemon = { at, lookups };
  remember();
  draw();
}

byId("dismiss").addEventListener("click", () => {
  events = {};
  remember();
  draw();
});
