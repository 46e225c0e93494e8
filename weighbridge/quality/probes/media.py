"""Makes seeded pictures and sounds, and has each model's own processor prepare them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter

from weighbridge.checkpoint.small_files import PROCESSOR_FILES, small_files_folder
from weighbridge.quality.probes.trial import Arguments
from weighbridge.runner.faults import UnknownClassError
from weighbridge.runner.models import Model, arguments_of
from weighbridge.runner.processors import load_feature_extractor, load_image_processor
from weighbridge_kernels.dtypes import Array

CAPTION = (
    "The picture shows a red circle, a blue square and a yellow triangle on green grass, under a "
    "pale blue sky. The circle is on the left, the square is in the middle and the triangle is on "
    "the right. The word HELLO is written above them in black letters."
)
MEDIA_ARGUMENTS = ("pixel_values", "input_features", "input_values")

_SIDE = 336
_SAMPLE_RATE = 16_000
_SOUND_SECONDS = 6
# These are the first three resonances of five vowels, in hertz.
_VOWELS = np.array(
    [(730, 1090, 2440), (270, 2290, 3010), (300, 870, 2240), (530, 1840, 2480), (570, 840, 2410)]
)
# One tile shows as much of a tower as seventeen do.
_ONE_TILE = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


def picture(seed: int) -> Image.Image:
    """Returns the scene that CAPTION describes, with seeded places, sizes and grain."""
    random = np.random.default_rng(seed)
    image = Image.new("RGB", (_SIDE, _SIDE), (170, 205, 240))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, int(random.integers(140, 200)), _SIDE, _SIDE), fill=(70, 140, 60))
    for place, (sides, colour) in enumerate(((60, "red"), (4, "blue"), (3, "yellow"))):
        circle = (60 + 108 * place, int(random.integers(190, 270)), int(random.integers(35, 55)))
        draw.regular_polygon(circle, sides, fill=colour)
    draw.text((int(random.integers(30, 110)), 40), "HELLO", fill="black", font_size=56)
    grain = random.normal(0, 6, (_SIDE, _SIDE, 3))
    soft = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8)))
    return Image.fromarray((soft + grain).clip(0, 255).astype(np.uint8))


def sound(seed: int, rate: int) -> Array:
    """Returns a voice that babbles: syllables of a hiss and a vowel, at a wandering pitch."""
    random = np.random.default_rng(seed)
    time = np.arange(rate // 4) / rate
    syllables = []
    for _ in range(4 * _SOUND_SECONDS):
        harmonics = random.uniform(100, 200) * np.arange(1, 25)[:, None]
        resonances = _VOWELS[random.integers(len(_VOWELS))]
        levels = (np.array([1, 0.5, 0.2]) / (1 + ((harmonics - resonances) / 90) ** 2)).sum(axis=1)
        phase = 2 * np.pi * harmonics * (time + random.uniform(-0.3, 0.3) * time**2)
        vowel = levels @ np.sin(phase) * np.hanning(len(time))
        syllables.append(vowel + random.normal(0, 0.15, len(time)) * np.exp(-40 * time))
    wave: Array = np.concatenate(syllables)
    wave *= 0.5 / np.abs(wave).max()
    return wave.astype(np.float32)


def media_inputs(model: Model, argument: str, seed: int) -> Arguments:
    """Returns a batch of one picture or sound, under the names of the model's arguments."""
    has_processor = any(name in model.checkpoint.side_files for name in PROCESSOR_FILES)
    if argument == "pixel_values":
        made = _processed_picture(model, seed) if has_processor else _plain_picture(model, seed)
    elif has_processor:
        made = _processed_sound(model, seed)
    else:
        made = _plain_sound(model, argument, seed)
    taken = arguments_of(model.module.forward) | {argument}
    inputs = {n: v for n, v in made.items() if n in taken and isinstance(v, torch.Tensor)}
    return {name: value.to(model.loader.device) for name, value in inputs.items()}


def _processed_picture(model: Model, seed: int) -> Any:
    with small_files_folder(model.checkpoint) as folder:
        processor = load_image_processor(folder)
    options = {name: False for name in _ONE_TILE if hasattr(processor, name)}
    return processor(images=[picture(seed)], return_tensors="pt", **options)


def _processed_sound(model: Model, seed: int) -> Any:
    with small_files_folder(model.checkpoint) as folder:
        extractor = load_feature_extractor(folder)
    rate = min(extractor.sampling_rate, 6 * _SAMPLE_RATE)
    return extractor(sound(seed, rate), sampling_rate=rate, return_tensors="pt")


def _plain_picture(model: Model, seed: int) -> Arguments:
    """Returns the picture at the size that the config names, for a model with no processor."""
    config = getattr(model.module.config, "vision_config", model.module.config)

    def pixels(size: int | Sequence[int]) -> torch.Tensor:
        height, width = (size, size) if isinstance(size, int) else size
        resized = np.asarray(picture(seed).resize((min(width, 1024), min(height, 1024))))
        return torch.tensor(resized).permute(2, 0, 1)[None] / 127.5 - 1

    # The Qwen family takes a picture as a list of patches.
    has_patches = hasattr(config, "temporal_patch_size") and hasattr(config, "spatial_merge_size")
    if has_patches and model.takes("image_grid_thw"):
        patch, side = config.patch_size, 4 * config.spatial_merge_size
        patches = pixels(side * patch).view(3, side, patch, side, patch).permute(1, 3, 0, 2, 4)
        frames = patches[:, :, :, None].expand(-1, -1, -1, config.temporal_patch_size, -1, -1)
        return {
            "pixel_values": frames.reshape(side * side, -1),
            "image_grid_thw": torch.tensor([[1, side, side]]),
        }
    if not (size := getattr(config, "image_size", None)):
        raise UnknownClassError("it has no image processor, and its config names no image size")
    values = pixels(size)
    if model.takes("pixel_attention_mask"):  # Idefics takes a list of pictures for each text.
        return {"pixel_values": values[None]}
    if config.model_type == "pixtral":
        return {"pixel_values": values, "image_sizes": torch.tensor([values.shape[-2:]])}
    return {"pixel_values": values}


def _plain_sound(model: Model, argument: str, seed: int) -> Arguments:
    wave, config = torch.tensor(sound(seed, _SAMPLE_RATE)), model.module.config
    if argument == "input_values":
        return {argument: wave[None]}
    if not hasattr(config, "num_mel_bins") or not hasattr(config, "max_source_positions"):
        raise UnknownClassError("it has no feature extractor")
    spectrum = torch.stft(wave, 400, 160, window=torch.hann_window(400), return_complex=True).abs()
    size = config.num_mel_bins, 2 * config.max_source_positions
    return {argument: torch.nn.functional.interpolate(spectrum[None, None].log1p(), size)[0]}
