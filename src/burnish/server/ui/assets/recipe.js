// Read and change a recipe's settings by their dotted keys.

export const settingOf = (recipe, key) =>
  key.split(".").reduce((section, name) => section?.[name], recipe) ?? undefined;

/** Return a copy with this value, or without the setting if the value is undefined. */
export function withSetting(section, key, value) {
  const [name, ...rest] = key.split(".");
  const next = isSection(section) ? { ...section } : {};
  next[name] = rest.length ? withSetting(next[name], rest.join("."), value) : value;
  // An empty `lora` asks for an adapter, but any other empty section says nothing.
  const isEmpty = rest.length && name !== "lora" && !Object.keys(next[name]).length;
  if (next[name] === undefined || isEmpty) delete next[name];
  return next;
}

/** Return the pairs of a key and a value. An empty section counts as a value. */
export const settingsIn = (section, prefix = "") =>
  Object.entries(section).flatMap(([name, value]) => {
    if (value === null) return [];
    const hasSettings = isSection(value) && Object.keys(value).length > 0;
    return hasSettings ? settingsIn(value, `${prefix}${name}.`) : [[prefix + name, value]];
  });

export const textOf = (value) =>
  typeof value === "string" ? value : (JSON.stringify(value) ?? "");

const isSection = (value) => value?.constructor === Object;
