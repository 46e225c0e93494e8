import { h } from "./dom.js";
import { bytes, shellWord } from "./format.js";
import { card, paged, path, snippet, table } from "./widgets.js";

// The findings which say that a runtime would refuse or misread the model.
const UNFIT_RUNTIMES = {
  sglang_misreads: "SGLang",
  transformers_misreads: "transformers",
  transformers_refuses: "transformers",
  vllm_refuses: "vLLM",
};

export const launchFinding = (report) =>
  report?.findings.find((finding) => finding.code === "launch_command");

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

/**
 * Shows the ways to load a result, but for runtimes that are unfit for it. `launchCommand` is the
 * manifest's. A saved report has no manifest, and shows the finding that tells the command.
 */
export function loadingSnippets(job, report, launchCommand) {
  const findings = report?.findings ?? [];
  const isRemote = job.output.uri.startsWith("s3://");
  const unfit = findings.map((finding) => UNFIT_RUNTIMES[finding.code]);
  const ways = waysToLoad(job, report, isRemote ? "model" : job.output.uri, launchCommand);
  const launch = launchFinding(report);
  const note = isRemote
    ? "Fetch the files into the folder model first."
    : "The path is on the machine that ran the job.";
  return card(
    "Load it",
    note,
    h(
      "div.padded.stack",
      !launchCommand && launch && h("p", launch.message),
      ways
        .filter(([runtime]) => !unfit.includes(runtime))
        .map(([runtime, code]) => snippet(runtime, code)),
    ),
  );
}

function waysToLoad({ request: { target }, output }, report, folder, launchCommand) {
  if (launchCommand) return [["SGLang", `cd ${shellWord(folder)}\n${launchCommand}`]];
  if (launchFinding(report)) return [];
  const literal = JSON.stringify(folder);
  const ours = [
    "PyTorch, as plain tensors",
    `from weighbridge.torch import load_state_dict\n\nweights = load_state_dict(${literal})`,
  ];
  const has = (name) => output.files.some((file) => file.name === name);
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
