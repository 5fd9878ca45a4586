// Draws where prompt tokens came from, and why the rest were computed.

import { byId, element, fill, update, write } from "./dom.js";
import { UNKNOWN, count, counted, percent } from "./format.js";

const SOURCES = { loaded: "Loaded from kvcache", local: "Engine's own cache", computed: "Computed" };

const tokens = (sums, source) => sums[`${source}_tokens`];
const share = (sums, source) => percent(tokens(sums, source), sums.prompt_tokens, UNKNOWN);

function describeRequests({ recent, total }) {
  if (recent.requests) return `The last ${counted(recent.requests, "request")}, within 15 minutes`;
  if (total.requests) return "No engine has reported a request lately.";
  return "No engine has reported a request yet. Older connectors do not report them.";
}

function drawSources({ recent, total }) {
  const figure = ([source, title]) => {
    const notes = [
      recent.requests && counted(tokens(recent, source), "token"),
      total.requests && `${share(total, source)} since the start`,
    ];
    return element(
      "div",
      { className: source },
      element("h3", {}, title),
      element("strong", {}, share(recent, source)),
      ...notes.filter(Boolean).map((note) => element("p", {}, note)),
    );
  };
  const stripe = (source) => {
    const node = element("div", { className: source });
    node.style.flexGrow = tokens(recent, source);
    return node;
  };
  update(byId("shares"), Object.entries(SOURCES).map(figure));
  update(byId("split"), Object.keys(SOURCES).map(stripe));
}

function drawCauses({ recent, causes }) {
  const row = (cause) => [
    element("code", {}, cause.reason),
    percent(cause.tokens, recent.prompt_tokens),
    count(cause.tokens),
    count(cause.requests),
    cause.advice,
  ];
  fill("causes", causes.map(row));
  const none = recent.requests ? "No recent request missed." : "Unknown until there is a request.";
  write({ "no-causes": none });
}

export function drawShares(status) {
  write({ requests: describeRequests(status) });
  drawSources(status);
  drawCauses(status);
}
