"""The causal language models of transformers that no quantized target takes, by the reason."""

REFUSED = {
    "Conv1D layers, stored `[in, out]`": "gpt2 gpt-sw3 openai-gpt",
    "Layers that share weights": "zamba zamba2",
    "Stacked experts whose class does not say how they come apart": (
        "aria_text dbrx ergo inkling_text inkling2_text inkling2_loop_text jetmoe"
    ),
}
