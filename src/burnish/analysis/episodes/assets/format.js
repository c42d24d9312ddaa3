// Values as people read them.

export function number(value) {
  if (typeof value !== "number") return "–";
  const size = Math.abs(value);
  if (size >= 1000) return Math.round(value).toLocaleString("en");
  const rounded = Number(value.toPrecision(4));
  return size && size < 0.0001 ? Number(value.toPrecision(3)).toExponential() : String(rounded);
}

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(bytes || 1) / 3));
  return `${Number((bytes / 1000 ** power).toPrecision(3))} ${["bytes", "kB", "MB", "GB"][power]}`;
}

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (minutes < 1) return `${Math.floor(seconds)} s`;
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export const moment = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const titleOf = (job) => job.name || job.alias || job.id;

/** Nested settings as YAML. Whatever is not a plain word is written as JSON, which YAML reads. */
export function yaml(settings, indent = "") {
  const lines = Object.entries(settings).map(([key, value]) => {
    const isSection = value?.constructor === Object && Object.keys(value).length > 0;
    const rest = isSection ? `\n${yaml(value, `${indent}  `)}` : ` ${scalar(value)}\n`;
    return `${indent}${scalar(key)}:${rest}`;
  });
  return lines.join("");
}

function scalar(value) {
  if (Array.isArray(value)) return `[${value.map(scalar).join(", ")}]`;
  const isWord = typeof value === "string" && /^[a-z][\w./-]*$/i.test(value);
  return isWord && !/^(true|false|null)$/i.test(value) ? value : JSON.stringify(value);
}
