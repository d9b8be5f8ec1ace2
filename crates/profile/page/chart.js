// A canvas that stays sharp, follows the colour scheme, and answers to mouse, touch and keys.

/** A pointer that moves further than this, in pixels, is dragging and not clicking. */
const CLICK_SLACK = 6;

class Chart {
  /**
   * `paint()` draws in CSS pixels. `itemAt(x, y)` finds what is there, or null; `describe(item)` gives its tooltip,
   * and `choose(item)` follows a click or a tap. `keys` has an action for each key that the chart takes.
   */
  constructor(canvas, { paint, itemAt, describe, choose, keys }) {
    Object.assign(this, { canvas, paint, context: canvas.getContext("2d") });
    new ResizeObserver(() => this.draw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());

    let pressedAt = 0;
    canvas.addEventListener("pointerdown", (event) => (pressedAt = event.offsetX));
    canvas.addEventListener("click", (event) => {
      if (Math.abs(event.offsetX - pressedAt) <= CLICK_SLACK) choose(itemAt(event.offsetX, event.offsetY));
    });
    canvas.addEventListener("pointermove", (event) => {
      const item = event.pointerType === "touch" ? null : itemAt(event.offsetX, event.offsetY);
      showTooltip(event, item === null ? null : describe(item));
    });
    canvas.addEventListener("pointerleave", (event) => showTooltip(event, null));
    canvas.addEventListener("keydown", (event) => {
      if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key]();
    });
  }

  draw() {
    const { canvas, context } = this;
    this.width = canvas.clientWidth;
    this.height = canvas.clientHeight;
    this.colors = {};
    // A notebook may hold the page in a tab or a cell that is hidden.
    if (this.width === 0) return;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    this.paint();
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

  /** Marks what is chosen, in two colours so that it shows on any ground. */
  outline(x, y, width, height) {
    for (const [color, lineWidth] of Object.entries({ card: 4, text: 2 })) {
      Object.assign(this.context, { strokeStyle: this.color(color), lineWidth });
      this.context.strokeRect(x, y, width, height);
    }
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

/** The keys that move along `length` items, from `current()` by calling `choose(index)`. */
function keysAlong(length, current, choose) {
  const moveTo = (index) => choose(clamp(index, 0, length - 1));
  return {
    ArrowLeft: () => moveTo(current() - 1),
    ArrowRight: () => moveTo(current() + 1),
    Home: () => moveTo(0),
    End: () => moveTo(length - 1),
  };
}
