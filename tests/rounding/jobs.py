"""Short jobs on tiny models, and their scores in stock transformers."""

import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import weighbridge

TEXT = Path(weighbridge.__file__).parent / "runner/text/calibration.txt"
UNSEEN = TEXT.with_name("prose.txt")
QUICK = {"text_uri": str(UNSEEN), "tokens": 2048, "prompts": []}
CALIBRATION = {"text_uri": str(TEXT), "tokens": 1024}


def convert(source, target, folder, **fields):
    """Returns the report and a new folder that holds the result."""
    runs_source = {"max_size", "max_kl"} & {*target} or target.get(
        "rounding", "nearest"
    ) != "nearest"
    defaults = {"validation": QUICK} | ({"calibration": CALIBRATION} if runs_source else {})
    output = Path(tempfile.mkdtemp(dir=folder))
    return weighbridge.convert(source, target, output, **defaults | fields).report, output


@torch.no_grad()
def stock_kl(source, output):
    """Returns the KL that transformers finds when it loads the files itself."""
    ids = transformers.AutoTokenizer.from_pretrained(source)(UNSEEN.read_text()).input_ids[:2048]
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    models = load(source), load(output)
    models[1].hf_quantizer.compressor.decompress_model(models[1])
    torch.nn.Module.float(models[1])
    theirs, ours = (each(torch.tensor(ids).view(4, -1)).logits.log_softmax(-1) for each in models)
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def hashes(outcome):
    return {f.name: f.sha256 for f in outcome.output.files if "weighbridge" not in f.name}


def codes_of(report):
    return {finding.code for finding in report.findings}
