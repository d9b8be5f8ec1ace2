// Figures as people read them, in the units of the summary.

const count = (number) => Math.round(number).toLocaleString("en-US");
const counted = (number, thing) => `${count(number)} ${thing}${Math.round(number) === 1 ? "" : "s"}`;
const bytes = (number) => (number < 1024 ? `${Math.round(number)} B` : scaled(number / 1024, 1024, BYTE_UNITS));
const duration = (cycles) => scaled(cycles / target.clock_ghz, 1000, TIME_UNITS);

const BYTE_UNITS = ["KiB", "MiB", "GiB", "TiB"];
const TIME_UNITS = ["ns", "µs", "ms", "s"];

function scaled(value, base, [unit, ...larger]) {
  if (value >= base && larger.length > 0) return scaled(value / base, base, larger);
  return `${value.toFixed((value < 100) + (value < 10))} ${unit}`;
}

function percent(part, whole) {
  const share = (100 * part) / Math.max(whole, 1);
  return `${share.toFixed(share < 10 ? 1 : 0)}%`;
}

const ratio = (number) => `${number.toFixed(1)}×`;
