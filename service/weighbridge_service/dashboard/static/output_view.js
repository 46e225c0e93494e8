import { h } from "./dom.js";
import { bytes, shellWord } from "./format.js";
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

/** Leaves out a runtime that the report says would refuse or misread this model. */
export function loadingSnippets(job, report) {
  const findings = report?.findings ?? [];
  const isRemote = job.output.uri.startsWith("s3://");
  const isUnfit = (runtime) => findings.some((f) => f.code.startsWith(`${runtime.toLowerCase()}_`));
  const ways = waysToLoad(job, report, isRemote ? "model" : job.output.uri).filter(
    ([runtime]) => !isUnfit(runtime),
  );
  const note = isRemote
    ? "Fetch the files into the folder model first."
    : "The path is on the machine that ran the job.";
  return card(
    "Load it",
    note,
    h(
      "div.padded.stack",
      ways.map(([runtime, code]) => snippet(runtime, code)),
    ),
  );
}

function waysToLoad({ request: { target }, output }, report, folder) {
  const findings = report?.findings ?? [];
  const literal = JSON.stringify(folder);
  const ours = [
    "PyTorch, as plain tensors",
    `from weighbridge.torch import load_state_dict\n\nweights = load_state_dict(${literal})`,
  ];
  const has = (name) => output.files.some((file) => file.name === name);
  const launch = findings.find((finding) => finding.code === "launch_command");
  if (launch)
    return [["SGLang", `cd ${shellWord(folder)}\n${launch.message.split("run: ").pop()}`]];
  if (target.container === "pt") {
    return [
      ["PyTorch", `import torch\n\nweights = torch.load(${JSON.stringify(`${folder}/model.pt`)})`],
    ];
  }
  const vllm = ["vLLM", `vllm serve ${shellWord(folder)}`];
  const isStock =
    !["scale-weight", "tensors"].includes(target.layout) && !target.packed && has("config.json");
  const isLanguageModel = ["tokenizer.json", "tokenizer.model", "tokenizer_config.json"].some(has);
  if (!isStock || !isLanguageModel || report?.outputs) return [ours];
  // Only a model with an encoder or a tower has this gate, and it is no plain causal model.
  const hasEncoder = report?.gates.some((gate) => gate.name === "min_cosine");
  if (target.layout === "modelopt" || hasEncoder) return [vllm, ours];
  const needs =
    target.format === "torch" || target.layout === "deepseek"
      ? ""
      : "# pip install compressed-tensors\n";
  const code = `${needs}from transformers import AutoModelForCausalLM\n\nmodel = AutoModelForCausalLM.from_pretrained(${literal})`;
  return [vllm, ["transformers", code], ours];
}
