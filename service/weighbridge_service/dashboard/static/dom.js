// The only way that pages make elements. Strings become text nodes and are never parsed as markup.

/** `h("a.button", { href, onclick }, "text", child)`. Null and false children are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value === null || value === undefined || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style")
      Object.entries(value).forEach((rule) => element.style.setProperty(...rule));
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Brings `element` up to date in place, so that a poll disturbs neither focus nor selection. */
export function patch(element, ...children) {
  morphChildren(element, h("div", children));
}

function morphChildren(old, wanted) {
  const nodes = [...wanted.childNodes];
  while (old.childNodes.length > nodes.length) old.lastChild.remove();
  nodes.forEach((node, index) => {
    const present = old.childNodes[index];
    if (!present) old.append(node);
    else if (!present.cloneNode().isEqualNode(node.cloneNode())) present.replaceWith(node);
    else if (!present.isEqualNode(node)) {
      // A button that reads differently does something else, and its listener is on the new one.
      // A live one only tells of its own success.
      if (node.nodeName !== "BUTTON") morphChildren(present, node);
      else if (!node.ariaLive) present.replaceWith(node);
    }
  });
}
