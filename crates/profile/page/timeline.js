// The timeline: loops, ops, steps and their phases in modelled time, with zoom.

const PHASES = ["sync", "exchange", "compute"];
const LANE_HEIGHT = 26;
const GUTTER = 72;
const FEWEST_CYCLES_IN_VIEW = 100;

function describeStep(step, index) {
  const { cost } = step;
  const cycles = cyclesOf(cost);
  return [
    `Step ${index}: ${step.name}`,
    titleOf(ops[step.op]),
    `${count(cycles)} cycles, ${duration(cycles)}, ${percent(cycles, totalCycles)} of the run`,
    PHASES.map((phase) => `${phase} ${count(cost[phase])}`).join(", "),
    cost.supersteps > 1 &&
      `${count(cost.supersteps)} supersteps, of ${count(cycles / cost.supersteps)} cycles on average`,
    `${counted(step.tiles, "tile")}, imbalance ${imbalanceOf(cost).toFixed(1)}×, ${bytes(cost.bytes)} moved`,
  ];
}

function describeOp(op) {
  const cycles = cyclesOf(op.cost);
  return [titleOf(op), op.source, `${count(cycles)} cycles, ${percent(cycles, totalCycles)} of the run`, ...op.plan];
}

/** Each lane has blocks from `start` to `end`, in cycles. */
function timelineLanes() {
  const edges = [0];
  steps.forEach((step, index) => edges.push(edges[index] + cyclesOf(step.cost)));
  const [loopLanes, opBlocks, stepBlocks, phaseBlocks, tileBlocks] = [[], [], [], [], []];
  for (const { steps: body, times, depth } of loops) {
    const [start, end, text] = [edges[body.start], edges[body.end], `loop × ${count(times)}`];
    const describe = () => [text, `${count(end - start)} cycles, ${percent(end - start, totalCycles)} of the run`];
    (loopLanes[depth] ??= { name: "Loops", blocks: [] }).blocks.push({ start, end, text, describe });
  }
  steps.forEach((step, index) => {
    const block = {
      start: edges[index],
      end: edges[index + 1],
      op: step.op,
      describe: () => describeStep(step, index),
    };
    const op = ops[step.op];
    if (opBlocks.at(-1)?.op === step.op) opBlocks.at(-1).end = block.end;
    else opBlocks.push({ ...block, text: titleOf(op), describe: () => describeOp(op) });
    stepBlocks.push({ ...block, text: step.name });
    tileBlocks.push({ ...block, color: "data", height: step.tiles / target.tiles });
    let start = block.start;
    for (const phase of PHASES) phaseBlocks.push({ ...block, start, end: (start += step.cost[phase]), color: phase });
  });
  const lanes = { Ops: opBlocks, Steps: stepBlocks, Phases: phaseBlocks, "Tiles used": tileBlocks };
  return [...loopLanes, ...Object.entries(lanes).map(([name, blocks]) => ({ name, blocks }))];
}

function showTimeline() {
  const [canvas, lanes] = [find("#timeline canvas"), timelineLanes()];
  const whole = Math.max(totalCycles, 1);
  let view = { start: 0, length: whole };
  const cyclesAPixel = () => view.length / (chart.width - GUTTER);
  const cyclesAt = (x) => view.start + (x - GUTTER) * cyclesAPixel();
  const xOf = (cycles) => clamp(GUTTER + (cycles - view.start) / cyclesAPixel(), GUTTER, chart.width);
  const blockAt = (x, y) => {
    const blocks = x < GUTTER ? [] : (lanes[Math.floor(y / LANE_HEIGHT) - 1]?.blocks ?? []);
    return blocks.find(({ start, end }) => start <= cyclesAt(x) && cyclesAt(x) < end);
  };

  function paintAxis() {
    const roughNanoseconds = (140 * cyclesAPixel()) / target.clock_ghz;
    const power = 10 ** Math.floor(Math.log10(roughNanoseconds));
    const interval = [5, 2, 1].find((factor) => factor * power <= roughNanoseconds) * power * target.clock_ghz;
    // Three digits cannot tell the ticks of a deep zoom apart, so they count from the left edge.
    for (let offset = 0; offset < view.length; offset += interval) {
      const x = xOf(view.start + offset);
      chart.box("line", x, 4, 1, chart.height);
      if (x + 60 < chart.width)
        chart.text("muted", `${view.start > 0 ? "+" : ""}${offset ? duration(offset) : 0}`, x + 4, 12);
    }
  }

  function paintBlock({ start, end, op, text, color, height = 1 }, top) {
    const [x, width, full] = [xOf(start), xOf(end) - xOf(start), LANE_HEIGHT - 3];
    if (width <= 0) return;
    const [isSelected, tall] = [op === selection.op, Math.max(1, height * full)];
    chart.context.globalAlpha = selection.op === null || isSelected ? 1 : 0.4;
    chart.box(
      color ?? (isSelected ? "selected" : "block"),
      x,
      top + full - tall,
      text && width > 2 ? width - 1 : width,
      tall,
    );
    if (text) chart.label(text, x + 4, top + full / 2, width - 8);
    chart.context.globalAlpha = 1;
  }

  function paint() {
    paintAxis();
    lanes.forEach(({ name, blocks }, index) => {
      const top = (index + 1) * LANE_HEIGHT;
      chart.text("muted", name, 0, top + LANE_HEIGHT / 2 - 1);
      blocks.forEach((block) => paintBlock(block, top));
    });
    const shown = view.length < whole ? `${duration(view.length)} from ${duration(view.start)}` : "the whole run";
    find("#timeline output").textContent = shown;
  }

  function look(start, length) {
    view = { start: clamp(start, 0, whole - length), length };
    chart.draw();
  }

  function zoom(factor, around = view.start + view.length / 2) {
    const length = Math.min(Math.max(view.length / factor, FEWEST_CYCLES_IN_VIEW), whole);
    look(around - ((around - view.start) * length) / view.length, length);
  }

  canvas.style.height = `${(lanes.length + 1) * LANE_HEIGHT}px`;
  const chart = new Chart(canvas, paint, (x, y) => blockAt(x, y)?.describe());
  find("#timeline [name=in]").onclick = () => zoom(2);
  find("#timeline [name=out]").onclick = () => zoom(1 / 2);
  find("#timeline [name=all]").onclick = () => look(0, whole);
  canvas.ondblclick = (event) => zoom(4, cyclesAt(event.offsetX));
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(2 ** (-event.deltaY / 200), cyclesAt(event.offsetX));
  };
  canvas.onkeydown = (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (direction) look(view.start + (direction * view.length) / 5, view.length);
  };

  let grabbed = { x: 0, start: 0 };
  canvas.onpointerdown = (event) => {
    grabbed = { x: event.offsetX, start: view.start };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (canvas.hasPointerCapture(event.pointerId))
      look(grabbed.start + (grabbed.x - event.offsetX) * cyclesAPixel(), view.length);
  };
  canvas.onclick = (event) => {
    const wasDragged = Math.abs(event.offsetX - grabbed.x) > 3;
    if (!wasDragged) selection.toggle(blockAt(event.offsetX, event.offsetY)?.op ?? null);
  };
}

if (profile.run) showTimeline();
