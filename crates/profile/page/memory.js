// Memory against the limit: for each tile, and on the fullest tile for each step.

const PLOT = { left: 64, top: 18, bottom: 20 };

/** Columns of stacked bytes. `partsOf(index)` gives the [colour, bytes] of one column, from the bottom. */
class ByteColumns {
  constructor(canvas, { length, noun, partsOf, describe, showsLimit, marked }) {
    Object.assign(this, { length, noun, partsOf, showsLimit, marked });
    this.totals = Array.from({ length }, (_, index) => sum(partsOf(index).map(([, amount]) => amount)));
    this.chart = new Chart(
      canvas,
      () => this.paint(),
      (x) => (x < PLOT.left ? null : describe(this.indexAt(x))),
    );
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
    const { chart, slots, length, noun } = this;
    const [width, floor] = [chart.width - PLOT.left, chart.height - PLOT.bottom];
    const most = Math.max(greatest(this.totals), this.showsLimit ? target.tile_bytes : 1);
    const heightOf = (amount) => (amount / most) * (floor - PLOT.top);
    const edgeOf = (slot) => PLOT.left + Math.round((slot * width) / slots);
    for (const level of [0, most / 2, most]) {
      chart.box("line", PLOT.left, floor - heightOf(level), width, 1);
      chart.text("muted", bytes(level), PLOT.left - 6, floor - heightOf(level), "right");
    }
    for (let slot = 0; slot < slots; slot++) {
      const wide = edgeOf(slot + 1) - edgeOf(slot) - (width / slots > 6 ? 1 : 0);
      let top = floor;
      for (const [color, amount] of this.partsOf(this.tallestIn(slot))) {
        chart.box(color, edgeOf(slot), (top -= heightOf(amount)), wide, heightOf(amount));
      }
    }
    if (target.tile_bytes <= most) {
      const y = floor - heightOf(target.tile_bytes);
      chart.box("bad", PLOT.left, y - 1, width, 2);
      chart.box("card", chart.width - 100, y - 17, 100, 16);
      chart.text("bad", `limit ${bytes(target.tile_bytes)}`, chart.width - 50, y - 8, "center");
    }
    chart.text("muted", `${noun} 0`, PLOT.left, floor + 13);
    if (length > 1) chart.text("muted", `${noun} ${length - 1}`, chart.width, floor + 13, "right");
    const x = PLOT.left + ((this.marked + 0.5) * width) / length;
    chart.text("text", "▼", clamp(x, 0, chart.width - 5), floor - heightOf(this.totals[this.marked]) - 7, "center");
  }
}

function showTileMemory() {
  const partsOf = (index) => {
    const { data, exchange, code, state } = tiles[index];
    return Object.entries({ data, tables: exchange, code: code + state });
  };
  const marked = profile.memory.fullest_tile;
  const options = { length: tiles.length, noun: "tile", partsOf, describe: describeTile, showsLimit: true, marked };
  new ByteColumns(find("#tile-memory canvas"), options);
}

function showLiveness() {
  const canvas = find("#liveness canvas");
  const summarize = (index) => {
    const { name, op, live } = steps[index];
    return [
      `Step ${index}${index === profile.memory.peak_step ? ", the peak" : ""}: ${name}, for ${titleOf(ops[op])}`,
      `${bytes(live.tile_bytes)} live on this tile, and ${bytes(live.chip_bytes)} on the chip`,
    ];
  };
  const partsOf = (index) => [[steps[index].op === selection.op ? "text" : "data", steps[index].live.tile_bytes]];
  const marked = profile.memory.peak_step;
  const columns = new ByteColumns(canvas, { length: steps.length, noun: "step", partsOf, describe: summarize, marked });

  function mark(index) {
    columns.marked = clamp(index, 0, steps.length - 1);
    const [[heading, figures], { live }] = [summarize(columns.marked), steps[columns.marked]];
    const rest = { name: "all smaller buffers", bytes: live.tile_bytes - sum(live.largest.map(({ bytes }) => bytes)) };
    const buffers = [...live.largest, rest]
      .filter(({ bytes }) => bytes > 0)
      .flatMap((buffer) => [
        element("p", { className: "buffer" }, buffer.name, element("b", {}, bytes(buffer.bytes))),
        bar([["data", buffer.bytes]], live.tile_bytes),
      ]);
    find("#largest").replaceChildren(
      element("p", {}, element("b", {}, heading)),
      element("small", {}, figures),
      ...buffers,
    );
    columns.chart.draw();
  }

  canvas.onclick = (event) => mark(columns.indexAt(event.offsetX));
  canvas.onkeydown = (event) => mark(columns.marked + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0));
  mark(marked);
}

showTileMemory();
if (steps.length > 0) showLiveness();
