// The model's stages, and when each queued, worked and waited during the last request.

import { $, duration, element } from "./dom.js";

// Text and audio come from different stages, so either may arrive first. They keep their places.
const MILESTONES = ["First text", "First audio", "Finished"];
const rows = new Map();

export function showStages(stages) {
  for (const { name, takes, gives } of stages) {
    const row = { track: element("div", { className: "track" }), time: element("span") };
    const kinds = element("span", {}, `${takes.join(", ")} → ${gives.join(", ")}`);
    $("stages").append(element("li", {}, element("b", {}, name), kinds, row.time, row.track));
    rows.set(name, row);
  }
}

/** A span as stretches of [state, from, to], in the order in which they are painted. */
function stretches({ start, end, queued, pauses = [] }) {
  const edges = [start, ...pauses.flat(), end];
  const working = [];
  for (let n = 0; n < edges.length; n += 2) working.push(["working", edges[n], edges[n + 1]]);
  return [["queued", Math.max(0, start - queued), start], ["waiting", start, end], ...working];
}

/** Short waits are not listed as pauses, so what lies between those is not always all work. */
function density({ start, end, worked, pauses = [] }) {
  const between = pauses.reduce((rest, [from, to]) => rest - (to - from), end - start);
  return between > worked ? worked / between : 1;
}

function bar([state, from, to], total) {
  const node = element("i", { className: state, title: `${state} for ${duration(to - from)}` });
  node.style.left = `min(${(100 * from) / total}%, 100% - 2px)`;
  node.style.width = `${(100 * (to - from)) / total}%`;
  return node;
}

/** `firsts` maps a milestone, such as "First audio", to the seconds that the browser waited. */
export function showTimeline({ timeline = [], firsts, revision }) {
  const total = Math.max(...timeline.map((span) => span.end), 1e-6);
  for (const [name, { track, time }] of rows) {
    const span = timeline.find(({ stage }) => stage === name);
    time.textContent = span ? `worked ${duration(span.worked)}` : timeline.length ? "not used" : "";
    track.replaceChildren(...(span ? stretches(span) : []).map((stretch) => bar(stretch, total)));
    if (span) track.style.setProperty("--density", density(span));
  }
  $("axis").hidden = !timeline.length;
  $("total").textContent = duration(total);
  const milestone = (what) => element("div", {}, element("dt", {}, what), element("dd", {}, duration(firsts.get(what))));
  $("milestones").replaceChildren(...MILESTONES.filter((what) => firsts.has(what)).map(milestone));
  $("footnote").textContent = revision ? `Answered by revision ${revision}` : "";
}
