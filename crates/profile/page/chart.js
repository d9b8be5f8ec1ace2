// A canvas that stays sharp, follows the colour scheme and the selection, and has a tooltip.

class Chart {
  /** `paint(chart)` draws in CSS pixels, and `describe(x, y)` gives the tooltip's lines there. */
  constructor(canvas, paint, describe) {
    Object.assign(this, { canvas, paint, context: canvas.getContext("2d"), width: 0, height: 0 });
    const draw = () => this.draw();
    new ResizeObserver(draw).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
    selection.listeners.push(draw);
    canvas.addEventListener("pointermove", (event) => showTooltip(event, describe(event.offsetX, event.offsetY)));
    canvas.addEventListener("pointerleave", (event) => showTooltip(event, null));
  }

  draw() {
    const { canvas, context } = this;
    [this.width, this.height, this.colors] = [canvas.clientWidth, canvas.clientHeight, {}];
    [canvas.width, canvas.height] = [this.width * devicePixelRatio, this.height * devicePixelRatio];
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    this.paint(this);
  }

  /** A colour of the style sheet by its name, or a hexadecimal one as it is. */
  color(name) {
    if (name.startsWith("#")) return name;
    return (this.colors[name] ??= getComputedStyle(this.canvas).getPropertyValue(`--${name}`).trim());
  }

  box(color, x, y, width, height) {
    this.context.fillStyle = this.color(color);
    this.context.fillRect(x, y, width, height);
  }

  text(color, text, x, y, textAlign = "left") {
    Object.assign(this.context, { fillStyle: this.color(color), textAlign });
    this.context.fillText(text, x, y);
  }

  /** Text that is cut to a width, or left out if hardly any would show. */
  label(text, x, y, width) {
    if (width < 24) return;
    const needed = this.context.measureText(text).width;
    const cut = `${text.slice(0, Math.max(0, Math.floor((text.length * width) / needed) - 2))}…`;
    this.text("text", needed <= width ? text : cut, x, y);
  }
}
