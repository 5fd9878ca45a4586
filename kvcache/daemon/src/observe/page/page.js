// Polls the daemon's status, and says why when there is none.

import { byId, write } from "./dom.js";
import { drawFigures } from "./figures.js";
import { moment } from "./format.js";
import { noticeRestart } from "./restarts.js";
import { drawShares } from "./shares.js";

const POLL_MS = 1000;
const PATIENCE_MS = 3000;
const REFUSALS = {
  401: "The daemon asks for its token. Give it as the password, with any user name.",
  403: "The daemon refuses this browser. Start it with --http-token-file.",
};
// This leaves out any password in the page's address, since `fetch` refuses such a URL.
const STATUS = new URL("status.json", location.origin + location.pathname);

let answered;

async function fetchStatus() {
  const reply = await fetch(`${STATUS}?no-prompt`, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!reply.ok) throw new Error("refused", { cause: reply.status });
  return reply.json();
}

/** The browser prompts for this request, and then sends the password with every poll. */
function signIn() {
  // It has no time limit, which would close the prompt. The polls report any failure.
  fetch(STATUS).catch(() => {});
}

function explain({ cause }) {
  const problem = REFUSALS[cause] ?? "The daemon is not answering.";
  const age = answered ? ` These figures are from ${moment(answered)}.` : "";
  write({ problem: problem + age });
  byId("sign-in").hidden = cause !== 401;
}

function draw(status) {
  noticeRestart(status);
  drawShares(status);
  drawFigures(status);
  document.querySelector("main").hidden = false;
  answered = new Date();
}

async function poll() {
  const status = await fetchStatus().catch(explain);
  setTimeout(poll, POLL_MS);
  byId("outage").hidden = Boolean(status);
  if (status) draw(status);
}

byId("sign-in").addEventListener("click", signIn);
poll();
