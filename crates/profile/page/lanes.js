// What the timeline shows: lanes of blocks in order, each from `start` to `end` in cycles.

/** Where each step starts, and where the last one ends. */
const stepEdges = [0];
steps.forEach((step, index) => stepEdges.push(stepEdges[index] + cyclesOf(step.cost)));

function loopLanes() {
  const lanes = [];
  loops.forEach(({ steps: body, depth }, index) => {
    const start = stepEdges[body.start];
    const end = stepEdges[body.end];
    const describe = () => describeLoop(index, end - start);
    if (end === start) return;
    lanes[depth] ??= { name: "Loops", blocks: [] };
    lanes[depth].blocks.push({ start, end, text: describe()[0], describe });
  });
  return lanes.filter(Boolean);
}

function timelineLanes() {
  const lanes = { Ops: [], Steps: [], Phases: [], "Tiles used": [] };
  for (const step of steps.filter(isShown)) {
    const op = ops[step.op];
    const blockOf = (start, end, looks) => ({ start, end, op: step.op, describe: () => describeStep(step), ...looks });
    const whole = (looks) => blockOf(stepEdges[step.index], stepEdges[step.index + 1], looks);
    if (lanes.Ops.at(-1)?.op === step.op) lanes.Ops.at(-1).end = stepEdges[step.index + 1];
    else lanes.Ops.push(whole({ text: titleOf(op), describe: () => describeOp(op) }));
    lanes.Steps.push(whole({ text: step.name }));
    lanes["Tiles used"].push(whole({ color: "data", height: step.tiles / target.tiles }));
    let start = stepEdges[step.index];
    for (const phase of PHASES.filter((phase) => step.cost[phase] > 0)) {
      lanes.Phases.push(blockOf(start, start + step.cost[phase], { color: phase }));
      start += step.cost[phase];
    }
  }
  return [...loopLanes(), ...Object.entries(lanes).map(([name, blocks]) => ({ name, blocks }))];
}

/** The position of the first block that ends after `cycles`, or the number of blocks. */
function firstAfter(blocks, cycles) {
  let low = 0;
  let high = blocks.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (blocks[middle].end > cycles) high = middle;
    else low = middle + 1;
  }
  return low;
}
