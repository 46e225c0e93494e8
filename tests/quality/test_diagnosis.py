"""Each kind of damage is rejected, with the right tensor first and the right cause."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import weighbridge
from tests.models import write_checkpoint
from tests.quality import damage
from weighbridge_kernels.dtypes import BF16, F32

UNCHECKED = {"validation": {"level": "none"}}


@dataclass
class Subject:
    reference: Path
    candidate: Path
    head_size: int

    def __post_init__(self):
        (self.candidate / "weighbridge-manifest.json").unlink(missing_ok=True)
        self.stored = damage.Stored(self.candidate / "model.safetensors")
        self.originals = weighbridge.open_checkpoint(self.reference).tensors
        tensors = weighbridge.open_checkpoint(self.candidate).tensors.values()
        self.modules = [t.name.removesuffix(".weight") for t in tensors if t.encoding.quantized]

    def pick(self, pattern, seed):
        return random.Random(seed).choice([m for m in self.modules if re.search(pattern, m)])

    def original(self, module):
        return self.originals[f"{module}.weight"].read(dtype=F32)

    def weigh(self):
        return weighbridge.validate(self.candidate, self.reference, validation={"level": "weights"})

    def first_finding(self, spoil):
        with self.stored.repaired() as stored:
            spoil(stored)
            report = self.weigh()
        assert report.verdict == "fail"
        return report.findings[0].tensor.removesuffix(".weight"), report.findings[0].cause


def smollm2(folder, target):
    files = ["config.json", "model.safetensors"]
    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    weighbridge.convert(source, target, folder, **UNCHECKED)
    return Subject(Path(source), folder, head_size=64)


def tiny_moe(folder, target):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 128,
        "moe_intermediate_size": 64,
        "num_hidden_layers": 3,
        "head_dim": 32,
    }
    config = transformers.Qwen3MoeConfig(
        vocab_size=256, num_attention_heads=4, num_experts=4, num_experts_per_tok=2, **sizes
    )
    transformers.Qwen3MoeForCausalLM(config).save_pretrained(folder / "source")
    weighbridge.convert(folder / "source", target, folder / "out", **UNCHECKED)
    return Subject(folder / "source", folder / "out", head_size=32)


def gpt2(folder, target):
    """Its first two blocks. Weighbridge does not quantize this family, so numpy does."""
    whole = weighbridge.open_checkpoint("hf://openai-community/gpt2").tensors
    matrices = [name for name in whole if re.fullmatch(r"h\.[01]\.\w+\.c_\w+\.weight", name)]
    original = {name: whole[name].read() for name in matrices}
    quantized = {}
    for name, weight in original.items():
        scale = np.array(np.abs(weight).max() / 224, BF16)
        quantized[name] = (weight / scale.astype(F32)).astype(damage.E4M3)
        quantized[name.replace(".weight", ".scale_weight")] = scale
    source = write_checkpoint(folder / "source", original, None)
    return Subject(source, write_checkpoint(folder / "out", quantized, None), head_size=64)


SUBJECTS = [
    (smollm2, "fp8"),
    (smollm2, "nvfp4"),
    (tiny_moe, "fp8"),
    (tiny_moe, "nvfp4"),
    (gpt2, "fp8"),
]


@pytest.fixture(scope="module", params=SUBJECTS, ids=lambda s: f"{s[0].__name__}-{s[1]}")
def subject(request, tmp_path_factory):
    make, target = request.param
    return make(tmp_path_factory.mktemp("subject"), target)


def test_undamaged_it_passes(subject):
    report = subject.weigh()
    assert {check.status for check in report.checks} <= {"pass", "not_run"}
    assert {e.code for e in report.findings if e.severity != "info"} <= {"transformers_misreads"}


@pytest.mark.parametrize(
    ("spoil", "where", "causes"),
    [
        (damage.double_scale, r"down_proj|mlp\.c_proj", {"scale_factor"}),
        (damage.double_scale, r"o_proj|attn\.c_proj", {"scale_factor"}),
        (damage.invert_scale, r"down_proj|mlp\.c_proj", {"scale_inverted"}),
        (damage.zero_all, r"down_proj|mlp\.c_proj", {"zeroed", "zeroed_expert"}),
        (damage.zero_columns, r"down_proj|mlp\.c_proj", {"zeroed_columns"}),
        (damage.zero_row, r"down_proj|mlp\.c_proj", {"zeroed_rows"}),
        (damage.one_nan, r".", {"non_finite"}),
    ],
)
def test_damage_to_one_tensor(subject, spoil, where, causes):
    module = subject.pick(where, seed=spoil.__name__)
    named, cause = subject.first_finding(lambda stored: spoil(stored, module))
    assert (named, cause in causes) == (module, True), cause
    assert (cause == "zeroed_expert") == (spoil is damage.zero_all and "expert" in module)


def test_saturation(subject):
    module = subject.pick(r"down_proj|mlp\.c_proj", seed=1)
    found = subject.first_finding(lambda s: damage.saturate(s, module, subject.original(module)))
    assert found == (module, "saturated")


@pytest.mark.parametrize("everywhere", [False, True])
def test_heads_left_in_gguf_s_order(subject, everywhere):
    layer = subject.pick(r"q_proj|attn\.c_proj", seed=2).rpartition(".")[0]
    modules = [m for m in subject.modules if re.search(r"[qk]_proj|attn\.c_proj", m)]
    modules = modules if everywhere else [m for m in modules if m.startswith(f"{layer}.")]
    named, cause = subject.first_finding(
        lambda stored: [damage.permute_heads(stored, m, subject.head_size) for m in modules]
    )
    assert (named in modules, cause) == (True, "permuted")


def test_a_layer_that_holds_the_next_one_s_weights(subject):
    count = 1 + max(int(re.search(r"\d+", module)[0]) for module in subject.modules)
    layer = random.Random(3).randrange(count - 1)
    modules = [m for m in subject.modules if int(re.search(r"\d+", m)[0]) == layer]

    def spoil(stored):
        for module in modules:
            damage.take_weights_of(stored, module, re.sub(r"\d+", str(layer + 1), module, count=1))

    named, cause = subject.first_finding(spoil)
    assert (named in modules, cause) == (True, "misplaced")


def test_a_fault_that_only_one_layout_can_have(subject):
    """A fused group with two global scales in NVFP4; a square matrix transposed in FP8."""
    if subject.stored.is_fp4(subject.modules[0]):
        module = subject.pick("v_proj", seed=4)
        own_scale = 0.9 / subject.stored.scale(module).item()
        found = subject.first_finding(
            lambda stored: damage.requantize(stored, module, subject.original(module), own_scale)
        )
        assert found == (module, "unshared_global_scale")
        return
    module = subject.pick(r"o_proj|attn\.c_proj", seed=4)
    found = subject.first_finding(
        lambda stored: damage.transpose(stored, module, subject.original(module))
    )
    assert found == (module, "transposed")
