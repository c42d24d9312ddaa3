// Elements are built from nodes and strings, never from markup, so users' text stays text.

const SVG = "http://www.w3.org/2000/svg";

export const h = (tag, attributes, ...children) =>
  build(document.createElement(tag), attributes, children);
export const svg = (tag, attributes, ...children) =>
  build(document.createElementNS(SVG, tag), attributes, children);

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

const isPresent = (value) => value !== undefined && value !== null && value !== false;

/** Replace an element's children. Lists are flattened, and null and false left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Like `fill`, but what would look the same stays, with its focus and its selected text. */
export function update(element, ...children) {
  const next = fill(element.cloneNode(), ...children);
  if (!next.isEqualNode(element)) element.replaceChildren(...next.childNodes);
}

export const field = (label, control, hint) =>
  h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", {}, hint));

export function section(title, content, controls) {
  const heading = h("div", { class: "heading" }, h("h2", {}, title), controls);
  return h("section", { "aria-label": title }, heading, content);
}

export const option = (value, label = value) => h("option", { value }, label);

export const button = (label, onclick, kind) =>
  h("button", { type: "button", onclick, class: kind }, label);

export const badge = (status) => h("span", { class: `badge ${status}` }, status);

export const notice = (kind, text) => h("p", { class: `notice ${kind}` }, text);

export const empty = (...content) => h("p", { class: "empty" }, content);

/** Wraps an action, so that its failure is shown in `place`. */
export const reporting = (place, action) => async (event) => {
  fill(place);
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") fill(place, notice("error", error.message));
  }
};

/** Change a scrolling element, and follow its end unless the reader has scrolled away. */
export function followingEnd(element, change) {
  const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 40;
  change();
  if (atEnd) element.scrollTop = element.scrollHeight;
}
