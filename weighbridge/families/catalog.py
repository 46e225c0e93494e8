"""The model families whose layers the tests compare with those of their real classes."""

from weighbridge.checkpoint import Checkpoint

_CAUSAL = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba bart beam bert
    bert-generation big_bird bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom blt
    camembert codegen cohere cohere2 cohere2_moe cohere_compass_text cpmant ctrl cwm
    data2vec-text deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 diffllama doge dory dots1
    dots3_note dots3_note_text electra emu3 emu3_text_model ergo ernie ernie4_5 ernie4_5_moe
    exaone exaone4 exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint fuyu gemma gemma2
    gemma3 gemma3_text gemma3n gemma3n_text gemma4 gemma4_assistant gemma4_text gemma4_unified
    gemma4_unified_assistant gemma4_unified_text git glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa
    got_ocr2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss gptj granite granite_swa
    granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text hunyuan_v1_dense
    hunyuan_v1_moe hy_v3 hy_v4 hyperclovax inkling2_loop_text inkling2_text inkling_text
    internlm3 iquestcoder jais2 jamba jetmoe kimi_linear kolibri1 kolibri1_1 laguna lara_mini
    lfm2 lfm2_moe lfm3 llama llama4 llama4_text longcat_flash mamba mamba2 marian mbart
    megatron-bert mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2
    minimax_m3_vl_text ministral ministral3 mistral mixtral mllama mllama_text_model
    modernbert-decoder moshi moss_transcribe_diarize mpt musicgen_decoder
    musicgen_melody_decoder mvp nanochat
    nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt param2moe pegasus persimmon phi
    phi3 phi4_multimodal phimoe plbart prophetnet qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe
    qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen4 qwen4_exp qwen4_exp_text qwen4_moe
    qwen4_moe_text qwen4_text recurrent_gemma reformer rembert roberta roberta-prelayernorm
    roc_bert roformer rwkv sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2
    trocr vaultgemma whisper xglm xlm xlm-roberta xlm-roberta-xl xlnet xlstm xmod youtu zaya
"""
_MULTIMODAL = """
    idefics3 internvl llava llava_next llava_onevision mistral3 paligemma qwen2_5_vl qwen2_audio
    qwen2_vl qwen3_vl qwen3_vl_moe smolvlm
"""
_DIFFUSION = """
    CogVideoXTransformer3DModel Flux2Transformer2DModel FluxTransformer2DModel
    HunyuanVideoTransformer3DModel LTXVideoTransformer3DModel PixArtTransformer2DModel
    QwenImageTransformer2DModel SD3Transformer2DModel WanTransformer3DModel
    ZImageTransformer2DModel
"""
CAUSAL, MULTIMODAL, DIFFUSION = (frozenset(s.split()) for s in (_CAUSAL, _MULTIMODAL, _DIFFUSION))
ENCODER_DECODER = frozenset({"mt5", "t5", "umt5"})
KNOWN = CAUSAL | MULTIMODAL | ENCODER_DECODER | DIFFUSION

CONV1D_FAMILIES = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = "Conv1D layers are stored as [in, out], which no runtime reads as quantized"
_SHARED = "layers share their weights, which no quantized layout can say"
REFUSED = {
    **dict.fromkeys(CONV1D_FAMILIES, _CONV1D),
    **dict.fromkeys(("zamba", "zamba2"), _SHARED),
    "dbrx": "experts lie end to end in one matrix, which no runtime reads as quantized",
}


def is_diffusers(checkpoint: Checkpoint) -> bool:
    marks = ("_class_name", "_diffusers_version")
    return checkpoint.is_diffusers or any(checkpoint.setting(mark) for mark in marks)


def family_of(checkpoint: Checkpoint) -> str:
    """transformers' `model_type`, or diffusers' class."""
    return str(checkpoint.setting("_class_name") or checkpoint.setting("model_type", "unnamed"))


def architecture_of(checkpoint: Checkpoint) -> str | None:
    """Returns the name of the class that saved the checkpoint, if its config has one."""
    config = checkpoint.config or {}
    match config.get("architectures") or [config.get("_class_name")]:
        case [str(name), *_]:
            return name
    return None


def generates_tokens(checkpoint: Checkpoint) -> bool:
    """Returns False only if the config names a class that has no head for the next token."""
    architecture = architecture_of(checkpoint)
    return not architecture or any(
        end in architecture for end in ("CausalLM", "LMHead", "Generation")
    )


def text_family_of(checkpoint: Checkpoint) -> str:
    """That of the language model, where there is more to the model than that."""
    for key in ("text_config", "llm_config", "language_config"):
        part = checkpoint.setting(key)
        if isinstance(part, dict) and part.get("model_type"):
            return str(part["model_type"])
    return family_of(checkpoint)
