"""Makes LoRA adapters with PEFT, and says what the adapted models answer."""

import warnings

import peft
import torch
import transformers

warnings.simplefilter("ignore")
transformers.logging.disable_progress_bar()


def adapt(base, folder, ids, auto_class="AutoModelForCausalLM", grow=0, as_pickle=False, **options):
    """Saves an adapter with random values. Returns the logits with it, and those without."""
    torch.manual_seed(1)
    model = getattr(transformers, auto_class).from_pretrained(base, dtype=torch.float32)
    if grow:
        model.resize_token_embeddings(model.config.vocab_size + grow)
    with torch.no_grad():
        before = model(input_ids=ids).logits
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(0.04 * torch.randn_like(parameter))
        adapted.save_pretrained(folder, safe_serialization=not as_pickle)
        return adapted.eval()(input_ids=ids).logits, before


def teach(base, folder, text, steps):
    """Trains an adapter on one text, and returns the losses."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(lora_alpha=16, target_modules="all-linear")
    )
    trained = [parameter for parameter in adapted.parameters() if parameter.requires_grad]
    optimizer, ids = (
        torch.optim.AdamW(trained, 1e-3),
        tokenizer(text, return_tensors="pt").input_ids,
    )
    losses = []
    for _ in range(steps):
        loss = adapted(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    adapted.save_pretrained(folder)
    return losses
