// The profile, and the selection that all views share.

const profile = JSON.parse(document.getElementById("profile").textContent);
const { target, ops, steps, loops, tiles } = profile;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const greatest = (numbers) => numbers.reduce((most, number) => Math.max(most, number), 0);
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

const cyclesOf = (cost) => cost.compute + cost.sync + cost.exchange;
const imbalanceOf = (cost) => Math.max(cost.slowest_vertex, 1) / Math.max(cost.mean_vertex, 1);
const bytesOf = (tile) => tile.data + tile.code + tile.state + tile.exchange;
const titleOf = (op) => (op.label ? `${op.name} in ${op.label}` : op.name);
const totalCycles = profile.run ? cyclesOf(profile.run.cost) : 0;

const selection = {
  op: null,
  listeners: [],
  select(op) {
    this.op = op;
    this.listeners.forEach((listener) => listener());
  },
  toggle(op) {
    this.select(op === this.op ? null : op);
  },
};
