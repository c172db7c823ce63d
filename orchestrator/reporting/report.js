// Renders the report from the JSON that report.py embeds in the page.
// Text from a model or a file is always inserted as a text node, never as markup.
"use strict";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SKILL_STATES = ["trial", "active", "withdrawn", "rejected"];
const SERIES_COLORS = ["#2f7de1", "#e0a021", "#2c9c6a", "#d5504c", "#8a63d2", "#3aa6b5", "#8b94a1"];
const MAX_LEGEND_ENTRIES = 12;
const MAX_POINTS_WITH_MARKERS = 30;
// A longer goal may be cut off in a node's summary line, so it is repeated in the node's body.
const MAX_SUMMARY_GOAL_CHARS = 50;
// The plot area and the size of a chart, in SVG user units. The left margin fits a label such as "1.25E-11".
const PLOT = { left: 60, bottom: 150, width: 290, height: 140 };
const CHART_VIEW_BOX = "0 0 364 172";
const SPARKLINE = { width: 140, height: 20, margin: 2 };

const report = JSON.parse(document.getElementById("data").textContent);
const metricRows = report.metrics;
const metricKeys = [...new Set(metricRows.flatMap(Object.keys))];
const lastCycle = metricRows.at(-1).cycle;

// DOM construction

/** Set the attributes of `element` and append `children`. Arrays are flattened, and falsy children are skipped. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    element.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child) element.append(child);
  }
  return element;
}

function createHtml(tag, attributes, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

function createSvg(tag, attributes, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function createButton(label, onClick) {
  const button = createHtml("button", {}, label);
  button.addEventListener("click", onClick);
  return button;
}

/** Format `value` with three significant digits. */
function formatNumber(value) {
  const notation = value && Math.abs(value) < 1e-3 ? "scientific" : "compact";
  return Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3, notation });
}

function getStateColor(state) {
  return `var(--${state})`;
}

function renderLegend(entries) {
  const items = entries.map(({ label, color }) =>
    createHtml("span", {}, createHtml("i", { style: `background:${color}` }), label),
  );
  return createHtml("div", { class: "legend" }, items);
}

// Line charts. A series is { label, key, color }, where `key` is a metric key and `color` is optional.

/** Return a series for each metric key that matches `pattern`, labelled with the pattern's first group. */
function findSeries(pattern, labelPrefix = "") {
  const matchingKeys = metricKeys.filter((key) => pattern.test(key));
  return matchingKeys.map((key) => ({ label: labelPrefix + key.match(pattern)[1], key }));
}

/** Return the range of the y axis, which includes 0 and ends at `fixedMax` or else at a round number. */
function computeValueRange(values, fixedMax) {
  const min = values.reduce((left, right) => Math.min(left, right), 0);
  const largestValue = values.reduce((left, right) => Math.max(left, right), 0) || 1;
  const roundingUnit = 2 * 10 ** Math.floor(Math.log10(largestValue / 2));
  return { min, max: fixedMax ?? Math.ceil(largestValue / roundingUnit) * roundingUnit };
}

function scaleCycle(cycle) {
  return PLOT.left + (PLOT.width * cycle) / (lastCycle || 1);
}

function scaleValue(value, { min, max }) {
  return PLOT.bottom - (PLOT.height * (value - min)) / (max - min);
}

function formatPoints(rows, key, range) {
  return rows.map((row) => `${scaleCycle(row.cycle)},${scaleValue(row[key], range)}`).join(" ");
}

function renderGridLines(range) {
  return [range.min, (range.min + range.max) / 2, range.max].flatMap((value) => {
    const y = scaleValue(value, range);
    return [
      createSvg("line", { x1: PLOT.left, x2: PLOT.left + PLOT.width, y1: y, y2: y }),
      createSvg("text", { x: PLOT.left - 5, y: y + 4, "text-anchor": "end" }, formatNumber(value)),
    ];
  });
}

function renderCycleTicks() {
  const cycles = new Set([0, Math.round(lastCycle / 2), lastCycle]);
  return [...cycles].map((cycle) => {
    const label = cycle === 0 ? "cycle 0" : `${cycle}`;
    return createSvg("text", { x: scaleCycle(cycle), y: PLOT.bottom + 16, "text-anchor": "middle" }, label);
  });
}

/** Return the confidence band of a line whose section also has the metrics `low` and `high`, or else null. */
function renderBand({ key, color, rows }, range) {
  const [lowKey, highKey] = ["low", "high"].map((bound) => key.replace(/[^/]*$/, bound));
  if (!(lowKey in rows[0])) return null;
  const points = `${formatPoints(rows, highKey, range)} ${formatPoints(rows.toReversed(), lowKey, range)}`;
  return createSvg("polygon", { points, fill: color, opacity: 0.14 });
}

function renderMarkers({ label, key, color, rows }, range) {
  if (rows.length > MAX_POINTS_WITH_MARKERS) return [];
  return rows.map((row) => {
    const attributes = { cx: scaleCycle(row.cycle), cy: scaleValue(row[key], range), r: 2.5, fill: color };
    const tooltip = createSvg("title", {}, `${label}, cycle ${row.cycle}: ${formatNumber(row[key])}`);
    return createSvg("circle", attributes, tooltip);
  });
}

function renderLine(line, range) {
  const { label, key, color, rows } = line;
  const attributes = { points: formatPoints(rows, key, range), fill: "none", stroke: color, "stroke-width": 1.6 };
  const polyline = createSvg("polyline", attributes, createSvg("title", {}, label));
  return [renderBand(line, range), polyline, ...renderMarkers(line, range)];
}

/** Return a chart of `seriesList` against the cycle, or null if the run has none of its metrics. */
function renderChart(title, seriesList, { max } = {}) {
  const lines = seriesList
    .map(({ label, key, color }, index) => ({
      label,
      key,
      color: color ?? SERIES_COLORS[index % SERIES_COLORS.length],
      rows: metricRows.filter((row) => key in row),
    }))
    .filter((line) => line.rows.length > 0);
  if (lines.length === 0) return null;
  const values = lines.flatMap((line) => line.rows.map((row) => row[line.key]));
  const range = computeValueRange(values, max);
  const plot = createSvg(
    "svg",
    { viewBox: CHART_VIEW_BOX, role: "img", "aria-label": title },
    renderGridLines(range),
    renderCycleTicks(),
    lines.flatMap((line) => renderLine(line, range)),
  );
  return createHtml("section", {}, createHtml("h3", {}, title), renderLegend(lines.slice(0, MAX_LEGEND_ENTRIES)), plot);
}

// The timeline of skill states

function formatPercentOfRun(cycleCount) {
  return `${(100 * cycleCount) / (lastCycle || 1)}%`;
}

/** Return the skill's benefit against the cycle, on an axis from -1 to 1, and its latest value as text. */
function renderBenefit(skillName) {
  const key = `skill/${skillName}/benefit`;
  const rows = metricRows.filter((row) => key in row);
  if (rows.length === 0) return [createHtml("span", {}), createHtml("span", {})];
  const { width, height, margin } = SPARKLINE;
  const middle = height / 2;
  const points = rows.map((row) => [
    margin + ((width - 2 * margin) * row.cycle) / (lastCycle || 1),
    middle - (middle - margin) * row[key],
  ]);
  const [lastX, lastY] = points.at(-1);
  const sparkline = createSvg(
    "svg",
    { class: "sparkline", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `Benefit of ${skillName}` },
    createSvg("line", { x1: 0, x2: width, y1: middle, y2: middle }),
    createSvg("polyline", { points: points.join(" "), fill: "none", stroke: SERIES_COLORS[0], "stroke-width": 1.3 }),
    createSvg("circle", { cx: lastX, cy: lastY, r: margin, fill: SERIES_COLORS[0] }),
  );
  return [sparkline, createHtml("span", { class: "benefit" }, rows.at(-1)[key].toFixed(2))];
}

function renderTimelineRow(skillName, decisions) {
  const segments = decisions.map(({ state, reason, cycle }, index) => {
    const endCycle = decisions[index + 1]?.cycle ?? lastCycle;
    const left = formatPercentOfRun(cycle);
    const width = formatPercentOfRun(endCycle - cycle);
    return createHtml("b", {
      title: `${state} from cycle ${cycle}: ${reason}`,
      style: `left:${left};width:${width};background:${getStateColor(state)}`,
    });
  });
  const latestDecision = decisions.at(-1);
  return createHtml(
    "div",
    { class: "timeline-row" },
    createHtml("span", { title: `When: ${latestDecision.when}\nDo: ${latestDecision.do}` }, skillName),
    createHtml("div", { class: "track" }, segments),
    renderBenefit(skillName),
    createHtml("span", {}, `${latestDecision.state}: ${latestDecision.reason}`),
  );
}

function renderTimeline() {
  const decisionsBySkill = Map.groupBy(report.decisions, (decision) => decision.name);
  if (decisionsBySkill.size === 0) return createHtml("p", {}, "This run has no skills.");
  const axisLabels = ["cycle 0", `${lastCycle}`].map((label) => createHtml("span", {}, label));
  const axis = createHtml("div", { class: "axis" }, axisLabels);
  const benefitLabel = createHtml("div", { class: "axis" }, "benefit, from −1 to 1");
  return createHtml(
    "div",
    { id: "timeline" },
    renderLegend(SKILL_STATES.map((state) => ({ label: state, color: getStateColor(state) }))),
    [...decisionsBySkill].map(([skillName, decisions]) => renderTimelineRow(skillName, decisions)),
    createHtml("div", { class: "timeline-row" }, createHtml("span", {}), axis, benefitLabel),
  );
}

// The tree browser

function getOutcomeClass(success) {
  if (success === 1) return "succeeded";
  return success === 0 ? "failed" : "";
}

function formatRewardAndAdvantage({ reward, advantage }) {
  const parts = [];
  if (reward !== null) parts.push(`R ${formatNumber(reward)}`);
  if (advantage !== null) parts.push(`A ${advantage > 0 ? "+" : ""}${formatNumber(advantage)}`);
  return parts.join("  ");
}

function renderNodeSummary(node) {
  return createHtml(
    "summary",
    {},
    createHtml("span", { class: `score ${getOutcomeClass(node.success)}` }, node.success?.toFixed(2) ?? "unknown"),
    createHtml("span", { class: "reward", title: "reward and advantage" }, formatRewardAndAdvantage(node)),
    node.goal,
  );
}

function renderNodeSteps(node) {
  const steps = node.steps.flatMap(([reply, output, raised]) => [
    createHtml("pre", { class: "reply" }, reply),
    createHtml("pre", { class: raised ? "raised" : "" }, output),
  ]);
  return createHtml(
    "div",
    { class: "steps" },
    node.goal.length > MAX_SUMMARY_GOAL_CHARS && createHtml("pre", {}, node.goal),
    node.skills.length > 0 && createHtml("p", {}, `read ${node.skills.join(", ")}`),
    steps,
    createHtml("p", {}, node.ending === "finished" ? `finished with ${node.value}` : node.ending),
  );
}

/** Return a collapsed node. Its steps and children are rendered when it is first expanded. */
function renderNode(node, childrenByPath) {
  const element = createHtml("details", { class: "node" }, renderNodeSummary(node));
  element.renderBody = () => {
    const isRendered = element.children.length > 1;
    if (isRendered) return;
    const children = childrenByPath.get(node.path.join()) ?? [];
    const childElements = children.map((child) => renderNode(child, childrenByPath));
    element.append(renderNodeSteps(node), createHtml("div", {}, childElements));
  };
  element.addEventListener("toggle", element.renderBody);
  return element;
}

function expandRecursively(nodeElement) {
  // The toggle event is asynchronous, so the children would not exist yet without this call.
  nodeElement.renderBody();
  nodeElement.open = true;
  for (const childElement of nodeElement.lastChild.children) {
    expandRecursively(childElement);
  }
}

function renderTree({ nodes, outage }) {
  const childrenByPath = Map.groupBy(nodes.slice(1), (node) => node.path.slice(0, -1).join());
  return [renderNode(nodes[0], childrenByPath), outage && createHtml("p", { class: "raised" }, outage)];
}

function formatArmTitle(hiddenNames, candidates) {
  if (candidates.length === 0) return "Trees";
  return hiddenNames ? `Hidden: without ${hiddenNames}` : `Shown: with ${candidates.join(", ")}`;
}

/** Return a section for each set of hidden skills, starting with the trees that were shown every candidate. */
function renderArms({ trees, candidates }) {
  const sortedTrees = trees.toSorted((a, b) => a.hidden_skills.length - b.hidden_skills.length);
  const treesByHiddenNames = Map.groupBy(sortedTrees, (tree) => tree.hidden_skills.join(", "));
  return [...treesByHiddenNames].map(([hiddenNames, armTrees]) => {
    const heading = createHtml("h3", {}, formatArmTitle(hiddenNames, candidates));
    return createHtml("section", { class: hiddenNames ? "hidden" : "shown" }, heading, armTrees.flatMap(renderTree));
  });
}

function formatGroupLabel(group) {
  const label = `cycle ${group.cycle}, ${group.heldout ? "held out" : "training"}: ${group.task_id}`;
  return group.candidates.length > 0 ? `${label}, testing ${group.candidates.join(", ")}` : label;
}

function renderTreeBrowser() {
  if (report.groups.length === 0) return createHtml("p", {}, "This run has no stored trees.");
  const options = report.groups.map((group) => createHtml("option", {}, formatGroupLabel(group)));
  const groupSelect = createHtml("select", { "aria-label": "group" }, options);
  const armsElement = createHtml("div", { class: "arms" });

  function showSelectedGroup() {
    armsElement.replaceChildren(...renderArms(report.groups[groupSelect.selectedIndex]));
  }

  function expandAllTrees() {
    armsElement.querySelectorAll("section > .node").forEach(expandRecursively);
  }

  const firstIndexWithCandidate = report.groups.findIndex((group) => group.candidates.length > 0);
  groupSelect.selectedIndex = Math.max(0, firstIndexWithCandidate);
  groupSelect.addEventListener("change", showSelectedGroup);
  showSelectedGroup();
  const controls = createHtml(
    "div",
    { class: "controls" },
    groupSelect,
    createButton("Expand all", expandAllTrees),
    createButton("Collapse all", showSelectedGroup),
  );
  return createHtml("div", {}, controls, armsElement);
}

// The page

function renderRunSummary() {
  const rolloutCount = metricRows
    .map((row) => (row["train/trees"] ?? 0) + (row["search/trees"] ?? 0))
    .reduce((total, count) => total + count, 0);
  const evaluatedRows = metricRows.filter((row) => "zero_skill/success" in row);
  const scores = evaluatedRows.map((row) => row["zero_skill/success"].toFixed(2));
  let text = `${lastCycle} cycles and ${rolloutCount.toLocaleString("en")} rollouts.`;
  if (scores.length > 0) text += ` Held-out success with no skills went from ${scores[0]} to ${scores.at(-1)}.`;
  const scoreWithSkills = metricRows.findLast((row) => "with_skills/success" in row)?.["with_skills/success"];
  if (scoreWithSkills !== undefined) text += ` Its latest value with skills is ${scoreWithSkills.toFixed(2)}.`;
  return createHtml("p", {}, text);
}

function renderMainCharts() {
  const heldoutSeries = [
    { label: "no skills", key: "zero_skill/success" },
    { label: "with skills", key: "with_skills/success" },
  ];
  const trainingSeries = [
    { label: "a candidate hidden", key: "train/success/hidden" },
    { label: "shown", key: "train/success/shown" },
  ];
  const stateSeries = SKILL_STATES.map((state) => ({
    label: state,
    key: `skills/${state}`,
    color: getStateColor(state),
  }));
  return createHtml(
    "div",
    { class: "charts" },
    renderChart("Held-out success", heldoutSeries, { max: 1 }),
    renderChart("Training success", trainingSeries, { max: 1 }),
    renderChart("Library", stateSeries),
  );
}

function renderDetailCharts() {
  return createHtml(
    "div",
    { class: "charts" },
    renderChart("Effective number of distinct answers", [
      { label: "training", key: "train/effective_answers" },
      { label: "held-out", key: "zero_skill/effective_answers" },
    ]),
    renderChart("Learnability", [{ label: "mean of the proposed tasks", key: "proposer/learnability" }]),
    renderChart("Success by depth", findSeries(/^depth\/(.*)\/success$/, "depth "), { max: 1 }),
    renderChart("Nodes by depth", findSeries(/^depth\/(.*)\/nodes$/, "depth ")),
    renderChart("Sampler–trainer KL", [{ label: "KL", key: "update/sampler_kl" }]),
    renderChart("Seconds", findSeries(/^seconds\/(.*)$/)),
  );
}

document.title = `${report.name}: r2orch report`;
populateElement(document.querySelector("main"), {}, [
  createHtml("h1", {}, report.name),
  renderRunSummary(),
  renderMainCharts(),
  createHtml("h2", {}, "Skill lifecycle"),
  renderTimeline(),
  createHtml("h2", {}, "Trees"),
  renderTreeBrowser(),
  createHtml("h2", {}, "More curves"),
  renderDetailCharts(),
  createHtml("h2", {}, "Settings"),
  createHtml("details", {}, createHtml("summary", {}, "config.yaml"), createHtml("pre", {}, report.config)),
]);
