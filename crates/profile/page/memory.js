// Memory against a tile's limit: for each tile, and on the fullest tile for each step.
// Every column is all that one tile needs, so it crosses the limit just when that tile does not fit.

const PLOT = { left: 64, top: 22, bottom: 20 };
const LABEL_HEIGHT = 13;
/** The limit is drawn unless it would squeeze the tallest column below this share of the height. */
const LEAST_HEIGHT_SHARE = 0.25;

/** Columns of stacked bytes. `partsOf(index)` gives the [colour, bytes] of one column, from the bottom. */
class ByteColumns {
  constructor(section, { length, nameOf, partsOf, describe, chosen }) {
    Object.assign(this, { section, length, nameOf, partsOf, describe, chosen });
    this.totals = Array.from({ length }, (_, index) => sum(partsOf(index).map(([, amount]) => amount)));
    const choose = (index) => index !== null && chosen.set(index);
    this.chart = new Chart(section.querySelector("canvas"), {
      paint: () => this.paint(),
      itemAt: (x) => (x < PLOT.left ? null : this.indexAt(x)),
      describe,
      choose,
      keys: keysAlong(length, () => chosen.index, choose),
    });
    chosen.listeners.push(() => this.chart.draw());
  }

  /** Where several columns share a pixel, the tallest stands for them, so that no peak is lost. */
  get slots() {
    return clamp(Math.floor(this.chart.width - PLOT.left), 1, this.length);
  }

  tallestIn(slot) {
    const [first, end] = [slot, slot + 1].map((edge) => Math.floor((edge * this.length) / this.slots));
    const totals = this.totals.slice(first, end);
    return first + totals.indexOf(greatest(totals));
  }

  indexAt(x) {
    const slot = Math.floor(((x - PLOT.left) / (this.chart.width - PLOT.left)) * this.slots);
    return this.tallestIn(clamp(slot, 0, this.slots - 1));
  }

  paint() {
    const { chart, slots, length, chosen } = this;
    const width = chart.width - PLOT.left;
    const floor = chart.height - PLOT.bottom;
    const tallest = Math.max(greatest(this.totals), 1);
    const showsLimit = tallest >= LEAST_HEIGHT_SHARE * target.tile_bytes;
    const most = Math.max(tallest, showsLimit ? target.tile_bytes : 0);
    const heightOf = (amount) => (amount / most) * (floor - PLOT.top);
    const edgeOf = (slot) => PLOT.left + Math.round((slot * width) / slots);
    // Another figure beside the limit's line would be read as the limit.
    const isClear = (level) => !showsLimit || heightOf(Math.abs(level - target.tile_bytes)) > LABEL_HEIGHT;
    for (const level of [0, most / 2, most].filter(isClear)) {
      chart.box("line", PLOT.left, floor - heightOf(level), width, 1);
      chart.text("muted", bytes(level), PLOT.left - 6, floor - heightOf(level), "right");
    }
    for (let slot = 0; slot < slots; slot++) {
      const wide = edgeOf(slot + 1) - edgeOf(slot) - (width / slots > 6 ? 1 : 0);
      let top = floor;
      for (const [color, amount] of this.partsOf(this.tallestIn(slot))) {
        top -= heightOf(amount);
        chart.box(color, edgeOf(slot), top, wide, heightOf(amount));
      }
    }
    this.paintLimit(showsLimit ? floor - heightOf(target.tile_bytes) : null);
    chart.text("muted", this.nameOf(0), PLOT.left, floor + LABEL_HEIGHT);
    if (length > 1) chart.text("muted", this.nameOf(length - 1), chart.width, floor + LABEL_HEIGHT, "right");
    const x = PLOT.left + ((chosen.index + 0.5) * width) / length;
    chart.text("text", "▼", clamp(x, 0, chart.width - 5), floor - heightOf(this.totals[chosen.index]) - 6, "center");
    showReadout(this.section, this.describe(chosen.index));
  }

  /** `y` is null if the limit is off the scale. */
  paintLimit(y) {
    const { chart } = this;
    const label = `one tile's limit: ${bytes(target.tile_bytes)}`;
    if (y === null) return chart.text("muted", `↑ ${label}`, chart.width, LABEL_HEIGHT / 2, "right");
    chart.box("bad", PLOT.left, y - 1, chart.width - PLOT.left, 2);
    chart.text("bad", bytes(target.tile_bytes), PLOT.left - 6, y, "right");
    chart.text("bad", `— ${label}`, chart.width, LABEL_HEIGHT / 2, "right");
  }
}

const overheadsOf = ({ code, state, exchange }) => Object.entries({ code: code + state, tables: exchange });

function showTileMemory() {
  new ByteColumns(find("#tile-memory"), {
    length: tiles.length,
    nameOf: (index) => `tile ${tileName(index)}`,
    partsOf: (index) => [...overheadsOf(tiles[index]), ["data", tiles[index].data]],
    describe: describeTile,
    chosen: chosenTile,
  });
}

class Liveness {
  section = find("#liveness");
  /** The peak stays even if the run passed over it, since it decides whether the program fits. */
  steps = steps.filter((step) => isShown(step) || step.index === profile.memory.peak_step);
  chosen = new Choice(this.fullestOf(this.steps));

  constructor() {
    const tile = tiles[profile.memory.fullest_tile];
    // Addresses are fixed before the run, so the tile needs room beyond what is live at its peak.
    const gaps = Math.max(tile.data - greatest(steps.map((step) => step.live_bytes)), 0);
    const fixedParts = [...overheadsOf(tile), ["gaps", gaps]];
    this.fixedBytes = sum(fixedParts.map(([, amount]) => amount));
    const { chart } = new ByteColumns(this.section, {
      length: this.steps.length,
      nameOf: (position) => `step ${this.steps[position].index}`,
      partsOf: (position) => {
        const { op, live_bytes } = this.steps[position];
        return [...fixedParts, [op === chosenOp.index ? "hot" : "data", live_bytes]];
      },
      describe: (position) => this.describe(this.steps[position]),
      chosen: this.chosen,
    });
    chosenOp.listeners.push(() => chart.draw());
    this.chosen.listeners.push(() => this.listBuffers());
    this.listBuffers();
  }

  /** The position of the first of some steps in which most is live. */
  fullestOf(some) {
    const most = greatest(some.map((step) => step.live_bytes));
    return Math.max(this.steps.indexOf(some.find((step) => step.live_bytes === most)), 0);
  }

  describe({ index, name, op, live_bytes }) {
    return [
      `Step ${index}${index === profile.memory.peak_step ? ", the peak" : ""}: ${name}, for ${titleOf(ops[op])}`,
      describeFullness(this.fixedBytes + live_bytes),
      `${bytes(live_bytes)} of that is live data`,
    ];
  }

  listBuffers() {
    const { largest, tile_bytes } = this.steps[this.chosen.index].live;
    const rest = { name: "all smaller buffers", bytes: tile_bytes - sum(largest.map((buffer) => buffer.bytes)) };
    const lineOf = (buffer) => [
      element("p", { className: "pair" }, buffer.name, element("b", {}, bytes(buffer.bytes))),
      bar([["data", buffer.bytes]], tile_bytes),
    ];
    find("#largest").replaceChildren(...[...largest, rest].filter((buffer) => buffer.bytes > 0).flatMap(lineOf));
  }

  showOp(op) {
    chosenOp.set(op);
    this.chosen.set(this.fullestOf(this.steps.filter((step) => step.op === op)));
    goTo(this.section, "canvas");
  }
}
