// Changes the document. Names come from clients, so they only become text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Leaves alone what has not changed, so that a selection lasts and an alert is read out once. */
export function update(parent, nodes) {
  nodes.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export function write(texts) {
  for (const [id, text] of Object.entries(texts)) update(byId(id), [new Text(text)]);
}

/** A cell is a string, a node, or a list of those. */
export function fill(id, rows) {
  const headings = byId(id).parentNode.tHead.rows[0].cells;
  const cell = (content, column) => {
    const node = element("td", { className: headings[column].className }, ...[content].flat());
    node.dataset.heading = headings[column].textContent.trim();
    return node;
  };
  update(byId(id), rows.map((row) => element("tr", {}, ...row.map(cell))));
}
