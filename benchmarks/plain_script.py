"""What a person would write to weigh a quantized model with transformers alone."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "Hi, who",
    "The capital of France is",
    "def fibonacci(n):",
    "To make a cup of tea, first",
]


@torch.no_grad()
def main(reference: str, candidate: str, text_file: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(reference, padding_side="left")
    tokens = tokenizer(Path(text_file).read_text(), return_tensors="pt").input_ids[0, :2049]
    windows = tokens.unfold(0, 513, 512)
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    logs, states = [], []
    for folder in (reference, candidate):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        output = model(windows[:, :-1], output_hidden_states=True, use_cache=False)
        logs.append(output.logits.flatten(0, 1).log_softmax(-1))
        states.append([hidden[:, 1::17].clone() for hidden in output.hidden_states])
        print(tokenizer.batch_decode(model.generate(**prompts, max_new_tokens=24, do_sample=False)))
    divergences = (logs[0].exp() * (logs[0] - logs[1])).sum(-1)
    losses = [torch.nn.functional.nll_loss(each, windows[:, 1:].flatten()) for each in logs]
    print("KL", divergences.mean(), divergences.quantile(torch.tensor([0.5, 0.9, 0.99])))
    print("perplexity ratio", (losses[1] - losses[0]).exp())
    print("top-1", (logs[0].argmax(-1) == logs[1].argmax(-1)).float().mean())
    print("drift", [(b - a).norm() / a.norm() for a, b in zip(*states, strict=True)])


if __name__ == "__main__":
    main(*sys.argv[1:])
