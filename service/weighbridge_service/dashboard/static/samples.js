import { h } from "./dom.js";
import { card } from "./widgets.js";

export function samplesView(samples) {
  const note =
    "Greedy continuations, for reading; no gate rests on them. Healthy models often part at a near tie.";
  return card("Generations", note, samples.map(sample));
}

/** The candidate's text, marked where it parts from the reference's. */
export function continuation({ reference, candidate, first_divergence: token }) {
  const at = token === null ? null : partingOffset(reference, candidate);
  return h("p.generated", marked(candidate, at));
}

function sample({ prompt, reference, candidate, first_divergence: token }) {
  const at = token === null ? null : partingOffset(reference, candidate);
  const side = (title, text) => h("div", h("h3", title), h("p.generated", marked(text, at)));
  const outcome = token === null ? "Identical" : `Differs from token ${token}`;
  return h(
    "article.sample",
    h("div.spread", h("p.prompt", prompt), reference !== null && h("span.chip", outcome)),
    h(
      "div.sides",
      reference !== null && side("Reference", reference),
      side("Candidate", candidate),
    ),
  );
}

/** The report counts tokens. This is the start of the word in which the texts part. */
function partingOffset(reference, candidate) {
  let offset = 0;
  while (offset < reference.length && reference[offset] === candidate[offset]) offset++;
  const endsWord = [reference, candidate].every((text) => !/^\w/.test(text.slice(offset)));
  const shared = endsWord ? /[\ud800-\udbff]?$/ : /\w*$/;
  return offset - reference.slice(0, offset).match(shared)[0].length;
}

function marked(text, at) {
  if (at === null) return text;
  const [word] = text.slice(at).match(/^\s*\S{0,24}/u);
  return [
    text.slice(0, at),
    h("mark", word || "(ends)"),
    h("span.parted", text.slice(at + word.length)),
  ];
}
