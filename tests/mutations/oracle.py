"""What the stock libraries do with a checkpoint. Nothing here asks Weighbridge."""

import hashlib
import inspect
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image

from tests.mutations.families import DIFFUSION, EMBEDDERS, SPECIAL, VOCABULARY, stock_class
from weighbridge.runner.texts import calibration_text

TEXT = "Two  CATS sat\n\tat the Cafe\u0301, in 1999 . \U0001f408 <think> a<|end|>b </s> it's so !"
CONVERSATION = [{"role": role, "content": role * 2} for role in ("user", "assistant", "user")]
# Every token, and far enough to leave a small attention window.
IDS = torch.arange(len(SPECIAL), VOCABULARY).unsqueeze(0)


def behaviour(folder, family, like):
    """Returns all that a user could notice, or None if the checkpoint does not load and run whole.

    `like` is the unchanged checkpoint, which says what files there should be, and holds the texts.
    """
    try:
        with torch.no_grad():
            return _digest(list(_observe(folder, family, like)))
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            return None
        raise


def _count_parameters(folder, family):
    stock = stock_class(family)
    read = stock.load_config if family in DIFFUSION else transformers.AutoConfig.from_pretrained
    with torch.device("meta"):
        return stock.from_config(read(folder)).num_parameters()


def _observe(folder, family, like):
    # A lost size may default to billions of weights, which loading would make up in memory.
    assert _count_parameters(folder, family) < 10**7
    options = {"torch_dtype" if family in DIFFUSION else "dtype": torch.float32}
    model, loading = stock_class(family).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not loading["missing_keys"] and not loading["mismatched_keys"]
    for parameter in model.parameters():  # A mapped file's alignment would change the last bits.
        parameter.data = parameter.data.clone()
    if family in DIFFUSION:
        yield _denoise(model.eval(), family)
        return
    inputs = {}
    if (like / "tokenizer.json").exists():
        yield from _tokenize(transformers.AutoTokenizer.from_pretrained(folder), _texts(like))
    if (like / "preprocessor_config.json").exists():
        inputs = _media(folder, model)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = IDS
    if model.main_input_name == "input_ids":
        inputs = _with_text(model, inputs)
    output = model(**inputs, return_dict=True)
    yield [output.get(name) for name in ("logits", "last_hidden_state", "pooler_output")]
    if model.can_generate():
        yield from _generate(model, inputs)
    if family in EMBEDDERS:
        from sentence_transformers import SentenceTransformer

        yield SentenceTransformer(str(folder), device="cpu").encode([TEXT, TEXT * 9])


@cache
def _texts(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = [tokenizer.decode([number]) for number in range(len(tokenizer))]
    every_byte = "".join(map(chr, [*range(0x800), *range(0x800, 0x110000, 0x1001)]))
    every_byte = every_byte.encode(errors="ignore").decode()
    # The merges were learned on that text, and some join only parts of characters.
    return [
        TEXT,
        calibration_text(),
        every_byte,
        *tokens,
        *(f"a {token} b{token}c" for token in tokens),
    ]


def _tokenize(tokenizer, texts):
    yield tokenizer(texts).input_ids
    yield tokenizer(TEXT * 20, truncation=True).input_ids, tokenizer("a", "b").input_ids
    yield tokenizer(["a", TEXT], padding=True).attention_mask
    every_id = [[number, 40] for number in range(VOCABULARY)]
    yield [tokenizer.batch_decode(every_id, skip_special_tokens=skips) for skips in (False, True)]
    yield tokenizer.eos_token_id, tokenizer.bos_token_id
    if tokenizer.chat_template:
        yield tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True).input_ids


def _media(folder, model):
    random = np.random.default_rng(0)
    if model.main_input_name in ("input_features", "input_values"):
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        return dict(
            extractor(random.normal(0.1, 0.2, 16000), sampling_rate=16000, return_tensors="pt")
        )
    picture = Image.fromarray(random.integers(0, 256, (150, 150, 3), dtype=np.uint8))
    made = transformers.AutoImageProcessor.from_pretrained(folder)([picture], return_tensors="pt")
    return {n: v for n, v in made.items() if n in inspect.signature(model.forward).parameters}


def _with_text(model, inputs):
    if "pixel_values" not in inputs:
        return inputs | {"input_ids": IDS}
    parts = model.get_image_features(**inputs).pooler_output
    count = sum(part.numel() // part.shape[-1] for part in parts)
    ids = torch.cat([IDS[:, :3], torch.full((1, count), SPECIAL.index("<image>")), IDS], dim=1)
    taken = inspect.signature(model.forward).parameters
    kinds = (ids == SPECIAL.index("<image>")).long()
    return (
        inputs
        | {"input_ids": ids}
        | {n: kinds for n in ("mm_token_type_ids", "token_type_ids") if n in taken}
    )


def _generate(model, inputs):
    stops = model.generation_config.eos_token_id
    yield sorted(stops) if isinstance(stops, list) else [stops]
    prompt = (
        {"input_features": inputs["input_features"]}
        if "input_features" in inputs
        else {"input_ids": IDS[:, :8]}
    )
    torch.manual_seed(0)
    # Without a cache, sums come in another order, and differ in their last bits.
    scored = {"return_dict_in_generate": True, "output_scores": True, "use_cache": True}
    yield model.generate(**prompt, max_new_tokens=3, **scored).scores


def _denoise(model, family):
    random = torch.Generator().manual_seed(1)
    prompt = {
        "encoder_hidden_states": torch.randn(1, 5, 32, generator=random),
        "pooled_projections": torch.randn(1, 16, generator=random),
        "timestep": torch.tensor([0.5]),
    }
    if family.startswith("SD3"):
        return model(torch.randn(1, 4, 8, 8, generator=random), **prompt).sample
    places = {"img_ids": torch.arange(27.0).view(9, 3), "txt_ids": torch.zeros(5, 3)}
    return model(torch.randn(1, 9, 8, generator=random), **prompt, **places).sample


def _digest(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return hashlib.sha256(np.asarray(value).tobytes()).hexdigest()
    return [_digest(each) for each in value] if isinstance(value, list | tuple) else value
