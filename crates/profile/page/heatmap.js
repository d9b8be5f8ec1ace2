// The heat map: one square for each tile, coloured by memory, busy cycles or traffic.

function describeTile(index) {
  const tile = tiles[index];
  if (!tile) return null;
  const { activity } = tile;
  return [
    `Tile ${index}`,
    `${count(bytesOf(tile))} bytes, ${percent(bytesOf(tile), target.tile_bytes)} of its memory`,
    `data ${bytes(tile.data)}, exchange tables ${bytes(tile.exchange)}`,
    `code and operand lists ${bytes(tile.code + tile.state)}`,
    activity && `busy for ${count(activity.busy)} cycles, ${percent(activity.busy, totalCycles)} of the run`,
    activity && `${bytes(activity.traffic)} sent and received`,
  ];
}

/** The colour that is `share` of the way between two of the form #rrggbb. */
function blend(from, to, share) {
  const channel = (color, at) => parseInt(color.slice(at, at + 2), 16);
  const mixed = [1, 3, 5].map((at) => Math.round(channel(from, at) * (1 - share) + channel(to, at) * share));
  return `#${mixed.map((value) => value.toString(16).padStart(2, "0")).join("")}`;
}

function showHeatMap() {
  const metrics = [
    { name: "memory", title: "Memory", value: bytesOf, show: bytes, limit: target.tile_bytes },
    {
      name: "busy",
      title: "Busy cycles",
      value: (tile) => tile.activity.busy,
      show: (cycles) => `${count(cycles)} cycles`,
    },
    { name: "traffic", title: "Traffic", value: (tile) => tile.activity.traffic, show: bytes },
  ].filter(({ name }) => name === "memory" || tiles[0].activity);
  let [metric, columns, side] = [metrics[0], 1, 1];

  function paint(chart) {
    columns = Math.min(tiles.length, Math.ceil(Math.sqrt((tiles.length * chart.width) / chart.height)));
    side = Math.min(chart.width / columns, chart.height / Math.ceil(tiles.length / columns));
    const values = tiles.map(metric.value);
    const [most, inner] = [greatest(values), side > 4 ? side - 1 : side];
    values.forEach((value, index) => {
      const [from, to, share] =
        value > metric.limit
          ? ["card", "bad", 0.5 + (0.5 * (value - metric.limit)) / (most - metric.limit)]
          : ["cold", "hot", value / most];
      const heat = value === 0 ? "page" : blend(chart.color(from), chart.color(to), share);
      const [x, y] = [(index % columns) * side, Math.floor(index / columns) * side];
      chart.box(heat, x, y, inner, inner);
    });
    const mean = sum(values) / values.length;
    const extremes = `${metric.show(most)} on tile ${values.indexOf(most)}; the mean is ${metric.show(mean)}.`;
    find("#heatmap output").textContent = most > metric.limit ? `${extremes} Red is over the limit.` : extremes;
    buttons.forEach((button) => (button.ariaPressed = button.name === metric.name));
  }

  const describe = (x, y) =>
    x < columns * side ? describeTile(Math.floor(y / side) * columns + Math.floor(x / side)) : null;
  const chart = new Chart(find("#heatmap canvas"), paint, describe);
  const buttons = metrics.map((choice) => {
    const onclick = () => {
      metric = choice;
      chart.draw();
    };
    return element("button", { name: choice.name, onclick }, choice.title);
  });
  find("#heatmap .heading").append(...buttons);
}

showHeatMap();
