// Building the page. A string always becomes a text node, so nothing that a user wrote is read as markup.

export const byId = (id) => document.getElementById(id);

/** `el("p.note.bad", "Text", child)`. Children that are false, null or undefined are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter((child) => child !== false && child != null));
  return node;
}

/** `fill`, unless that would change nothing. The reader then keeps their selection and focus. */
export function update(node, ...children) {
  const next = fill(node.cloneNode(), ...children);
  if (!next.isEqualNode(node)) node.replaceChildren(...next.childNodes);
}

/** Shows a line, or hides its place if there is none. */
export function say(node, text) {
  update(node, text || null);
  node.hidden = !text;
}

export const badge = (tone, text) => el(`span.badge.${tone}`, text);

/** From [name, value] pairs. Those without a value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null);
  return el("dl.facts", known.map(([name, value]) => el("div", el("dt", name), el("dd", value))));
}

export function linkTo(id, ...children) {
  const link = el("a", ...children);
  link.href = `#${encodeURIComponent(id)}`;
  return link;
}
