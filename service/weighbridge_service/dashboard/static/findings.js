import { h } from "./dom.js";
import { badge, paged, path } from "./widgets.js";

export function findingList(findings, onFindTensors) {
  function item({ severity, code, cause, tensor, message }) {
    const find = () =>
      h("button.link", { type: "button", onclick: () => onFindTensors(tensor) }, "Show the tensor");
    const isAboutTensor =
      tensor && (message.startsWith(`${tensor}: `) || !message.includes(tensor));
    return h(
      "li",
      badge(severity),
      h(
        "div",
        isAboutTensor && h("p", h("strong", path(tensor))),
        h("p", isAboutTensor ? message.replace(`${tensor}: `, "") : message),
        h(
          "div.chips.muted.small",
          h("code", code),
          cause && h("code", `cause: ${cause}`),
          tensor && onFindTensors && find(),
        ),
      ),
    );
  }
  return paged(findings, (rows) => h("ul.findings", rows.map(item)), 8);
}
