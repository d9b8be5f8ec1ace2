// The map of tiles: a square for each, chip by chip, coloured by memory, busy cycles or traffic.

const CHIP_GAP = 8;
const CHIP_NAME_HEIGHT = system.chips > 1 ? 18 : 0;
/** The height of one row of chips, and the most that all rows may take. */
const CHIP_HEIGHT = 230;
const MOST_MAP_HEIGHT = 460;

const METRICS = [
  { name: "memory", title: "Memory", value: bytesOf, show: bytes, limit: target.tile_bytes },
  { name: "busy", title: "Busy cycles", value: (tile) => tile.activity.busy, show: (busy) => counted(busy, "cycle") },
  { name: "traffic", title: "Traffic", value: (tile) => tile.activity.traffic, show: bytes },
].filter(({ name }) => name === "memory" || tiles.every((tile) => tile.activity));

/** The colour that is `share` of the way between two of the form #rrggbb. */
function blend(from, to, share) {
  const channel = (color, at) => parseInt(color.slice(at, at + 2), 16);
  const mixed = [1, 3, 5].map((at) => Math.round(channel(from, at) * (1 - share) + channel(to, at) * share));
  return `#${mixed.map((value) => value.toString(16).padStart(2, "0")).join("")}`;
}

/** Where each tile is: chips lie in a grid of panels, and tiles in a grid within each panel. */
class TileLayout {
  static chipsAcross = Math.ceil(Math.sqrt(system.chips));
  static chipsDown = Math.ceil(system.chips / this.chipsAcross);

  constructor(width, height) {
    this.panelWidth = (width + CHIP_GAP) / TileLayout.chipsAcross;
    this.panelHeight = height / TileLayout.chipsDown;
    const roomAcross = Math.max(this.panelWidth - CHIP_GAP, 1);
    const roomDown = Math.max(this.panelHeight - CHIP_NAME_HEIGHT, 1);
    this.columns = Math.min(tilesPerChip, Math.ceil(Math.sqrt((tilesPerChip * roomAcross) / roomDown)));
    this.side = Math.min(roomAcross / this.columns, roomDown / Math.ceil(tilesPerChip / this.columns));
  }

  cornerOf(tile) {
    const { chipsAcross } = TileLayout;
    const chip = Math.floor(tile / tilesPerChip);
    const onChip = tile % tilesPerChip;
    const top = Math.floor(chip / chipsAcross) * this.panelHeight + CHIP_NAME_HEIGHT;
    return {
      x: (chip % chipsAcross) * this.panelWidth + (onChip % this.columns) * this.side,
      y: top + Math.floor(onChip / this.columns) * this.side,
    };
  }

  tileAt(x, y) {
    const chip = Math.floor(y / this.panelHeight) * TileLayout.chipsAcross + Math.floor(x / this.panelWidth);
    const column = Math.floor((x % this.panelWidth) / this.side);
    const onChip = Math.floor(((y % this.panelHeight) - CHIP_NAME_HEIGHT) / this.side) * this.columns + column;
    const tile = chip * tilesPerChip + onChip;
    return column < this.columns && onChip >= 0 && onChip < tilesPerChip && tile in tiles ? tile : null;
  }
}

class HeatMap {
  section = find("#heatmap");
  metric = METRICS[0];

  constructor() {
    const canvas = find("#heatmap canvas");
    const choose = (tile) => tile in tiles && chosenTile.set(tile);
    canvas.style.height = `${Math.min(TileLayout.chipsDown * CHIP_HEIGHT, MOST_MAP_HEIGHT)}px`;
    this.chart = new Chart(canvas, {
      paint: () => this.paint(),
      itemAt: (x, y) => this.layout.tileAt(x, y),
      describe: describeTile,
      choose,
      keys: {
        ...keysAlong(tiles.length, () => chosenTile.index, choose),
        ArrowUp: () => choose(chosenTile.index - this.layout.columns),
        ArrowDown: () => choose(chosenTile.index + this.layout.columns),
      },
    });
    this.buttons = METRICS.map((metric) => {
      const onclick = () => {
        this.metric = metric;
        this.chart.draw();
      };
      return element("button", { name: metric.name, onclick }, metric.title);
    });
    find("#heatmap .heading").append(...this.buttons);
    chosenTile.listeners.push(() => this.chart.draw());
  }

  colorOf(value, most) {
    const { limit } = this.metric;
    const between = (from, to, share) => blend(this.chart.color(from), this.chart.color(to), share);
    if (value > limit) return between("card", "bad", 0.5 + (0.5 * (value - limit)) / (most - limit));
    return value === 0 ? "page" : between("cold", "hot", value / most);
  }

  paint() {
    const { chart, metric } = this;
    const layout = (this.layout = new TileLayout(chart.width, chart.height));
    const values = tiles.map(metric.value);
    const most = greatest(values);
    const inner = layout.side > 4 ? layout.side - 1 : layout.side;
    values.forEach((value, tile) => {
      const { x, y } = layout.cornerOf(tile);
      chart.box(this.colorOf(value, most), x, y, inner, inner);
      if (system.chips > 1 && tile % tilesPerChip === 0)
        chart.text("muted", `chip ${tile / tilesPerChip}`, x, y - CHIP_NAME_HEIGHT / 2);
    });
    const chosen = layout.cornerOf(chosenTile.index);
    chart.outline(chosen.x, chosen.y, inner, inner);

    const mean = metric.show(sum(values) / values.length);
    const extremes = `${metric.show(most)} on tile ${tileName(values.indexOf(most))}; the mean is ${mean}.`;
    find("#heatmap output").textContent = most > metric.limit ? `${extremes} Red is over the limit.` : extremes;
    this.buttons.forEach((button) => (button.ariaPressed = button.name === metric.name));
    showReadout(this.section, describeTile(chosenTile.index));
  }
}
