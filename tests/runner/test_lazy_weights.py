"""Our streamed forward pass against plain transformers, family by family."""

import pytest
import torch
import transformers

import weighbridge
from weighbridge.checkpoint.tensor import PlainTensor
from weighbridge.runner import loader
from weighbridge.runner.head import logits_of
from weighbridge.runner.models import load_model
from weighbridge.runner.passes import run_body
from weighbridge.runner.sampling import continue_prompts

SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "gpt2": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "gemma2": {"head_dim": 16, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0},
    "mamba": {"state_size": 8},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 8},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 96, "head_dim": 16},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "head_dim": 16},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 16, "kv_lora_rank": 16},
}
CPU = torch.device("cpu")


def saved(tmp_path, family, settings=None, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES | FAMILIES.get(family, {}) | (settings or {})
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path, **options)
    return model, weighbridge.open_checkpoint(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_streamed_and_resident_models_equal_the_stock_one(tmp_path, monkeypatch, family):
    monkeypatch.setattr(loader, "CHUNK_ELEMENTS", 1500)
    stock, checkpoint = saved(tmp_path, family)
    tokens = torch.randint(3, 256, (3, 21), generator=torch.Generator().manual_seed(0))
    expected = stock(tokens).logits.flatten(0, 1).log_softmax(-1)
    prompts = [[5, 6], [7, 8, 9, 10, 11], list(range(30, 50))]
    greedy = [
        stock.generate(torch.tensor([prompt]), max_new_tokens=4)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    for resident in (False, True):
        model = load_model(checkpoint, CPU, resident)
        hidden = run_body(model, tokens.tolist())
        actual = torch.cat([*logits_of(model, tokens.tolist(), hidden.values, 16)]).log_softmax(-1)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
        assert len(hidden.layer_samples) == 2
        assert continue_prompts(model, prompts, 4) == greedy
        assert bool(model.loader.kept) == resident


@pytest.mark.parametrize("stacked", [False, True])
@torch.no_grad()
def test_only_the_experts_that_a_token_reaches_are_read(tmp_path, monkeypatch, stacked):
    _, checkpoint = saved(tmp_path, "qwen3_moe", save_original_format=not stacked)
    expert_elements, read = [], PlainTensor.read

    def counting(tensor, start, stop, dtype=None):
        expert_elements.append((stop - start) * tensor.cols * ("experts" in tensor.name))
        return read(tensor, start, stop, dtype)

    monkeypatch.setattr(PlainTensor, "read", counting)
    run_body(load_model(checkpoint, CPU, resident=False), [[5]])
    layers, experts_in_use, matrices = 2, 2, 3
    assert sum(expert_elements) == layers * experts_in_use * matrices * 32 * 64
