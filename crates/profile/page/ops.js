// The table of ops: sorted by any column, filtered, and opened to show an op's steps.

function showOps() {
  const mostCycles = greatest(ops.map((op) => cyclesOf(op.cost)));
  const phases = (cost) =>
    bar(
      ["compute", "sync", "exchange"].map((phase) => [phase, cost[phase]]),
      mostCycles,
    );
  const named = (op) => [element("b", {}, titleOf(op)), element("code", {}, op.source ?? "")];
  const columns = [
    { title: "Op", isText: true, value: titleOf, show: (_, op) => (op.plan ? named(op) : [op.name]) },
    {
      title: "Plan",
      isText: true,
      value: (op) => op.plan?.join("\n") ?? "",
      show: (plan) => [element("small", {}, plan)],
    },
    {
      title: "Cycles",
      needsRun: true,
      value: (op) => cyclesOf(op.cost),
      show: (cycles, op) => [count(cycles), phases(op.cost)],
    },
    {
      title: "Share",
      needsRun: true,
      value: (op) => cyclesOf(op.cost),
      show: (cycles) => [percent(cycles, totalCycles)],
    },
    { title: "Supersteps", needsRun: true, value: (op) => op.cost.supersteps, show: (number) => [count(number)] },
    { title: "Moved", needsRun: true, value: (op) => op.cost.bytes, show: (number) => [bytes(number)] },
    {
      title: "Imbalance",
      needsRun: true,
      value: (op) => imbalanceOf(op.cost),
      show: (ratio) => [`${ratio.toFixed(1)}×`],
    },
    { title: "Most tiles", value: (op) => op.tiles, show: (number) => [count(number)] },
    { title: "Live", value: (op) => op.live_bytes, show: (number) => [bytes(number)] },
  ].filter((column) => profile.run || !column.needsRun);

  const [filter, body] = [find("#ops input"), find("#ops tbody")];
  const classOf = (column) => (column.isText ? "" : "number");
  const rowOf = (item, properties) => {
    const cell = (column) => element("td", { className: classOf(column) }, ...column.show(column.value(item), item));
    return element("tr", properties, ...columns.map(cell));
  };
  const rows = ops.map((op, index) => {
    const toggle = () => selection.toggle(index);
    const onkeydown = (event) => event.key === "Enter" && toggle();
    return rowOf(op, { className: "op", tabIndex: 0, onclick: toggle, onkeydown });
  });

  function showSteps() {
    body.querySelectorAll(".step").forEach((row) => row.remove());
    rows.forEach((row, index) => (row.ariaExpanded = index === selection.op));
    const stepRow = (step, index) =>
      rowOf({ ...step, name: `step ${index}: ${step.name}`, live_bytes: step.live.tile_bytes }, { className: "step" });
    rows[selection.op]?.after(
      ...steps.flatMap((step, index) => (step.op === selection.op ? stepRow(step, index) : [])),
    );
  }

  let sorted = { column: columns.find(({ title }) => title === (profile.run ? "Cycles" : "Live")), sign: -1 };
  function arrange() {
    const { column, sign } = sorted;
    const [values, wanted] = [ops.map(column.value), filter.value.toLowerCase()];
    const matches = (op) => [titleOf(op), op.source, ...op.plan].join(" ").toLowerCase().includes(wanted);
    const order = [...ops.keys()].filter((index) => matches(ops[index]));
    order.sort((a, b) => sign * (column.isText ? values[a].localeCompare(values[b]) : values[a] - values[b]));
    body.replaceChildren();
    order.forEach((index) => body.append(rows[index]));
    headers.forEach((header) => (header.ariaSort = null));
    headers[columns.indexOf(column)].ariaSort = sign > 0 ? "ascending" : "descending";
    showSteps();
  }

  const headers = columns.map((column) => {
    const onclick = () => {
      sorted = { column, sign: sorted.column === column ? -sorted.sign : column.isText ? 1 : -1 };
      arrange();
    };
    return element(
      "th",
      { className: classOf(column) },
      element("button", { name: column.title, onclick }, column.title),
    );
  });
  find("#ops thead").append(element("tr", {}, ...headers));
  filter.addEventListener("input", arrange);
  selection.listeners.push(showSteps);
  arrange();

  for (const button of document.querySelectorAll("#findings button")) {
    button.addEventListener("click", () => {
      filter.value = "";
      arrange();
      selection.select(Number(button.dataset.op));
      rows[selection.op].scrollIntoView({ block: "center" });
    });
  }
}

showOps();
