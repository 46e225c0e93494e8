import { h } from "./dom.js";
import { bytes } from "./format.js";
import { runtimeTitle } from "./runtimes.js";
import { card, paged, path, snippet, table } from "./widgets.js";

export function fileTable({ uri, files }, onDownload) {
  const name = (file) =>
    onDownload
      ? h(
          "button.link",
          { type: "button", title: "Download", onclick: () => onDownload(file) },
          path(file.name),
        )
      : path(file.name);
  const columns = [
    { title: "File", cell: name },
    { title: "SHA-256", cell: (file) => h("code.muted.hash", file.sha256) },
    { title: "Size", cell: (file) => bytes(file.size), numeric: true },
  ];
  return card(
    "Files",
    path(uri),
    paged(files, (rows) => table(columns, rows)),
  );
}

export function loadingSnippets({ output, request }, report) {
  const isRemote = output.uri.startsWith("s3://");
  const folder = isRemote ? "model" : output.uri;
  const inTorch =
    request.target.container === "pt"
      ? `import torch\n\nweights = torch.load(${JSON.stringify(`${folder}/model.pt`)})`
      : `from weighbridge.torch import load_state_dict\n\nweights = load_state_dict(${JSON.stringify(folder)})`;
  return card(
    "Load it",
    isRemote
      ? "Fetch the files into the folder model first."
      : "The path is on the machine that ran the job.",
    h(
      "div.padded.stack",
      (report?.runtimes ?? []).map((one) => one.snippet && snippet(runtimeTitle(one), one.snippet)),
      snippet("PyTorch, as plain tensors", inTorch),
    ),
  );
}
