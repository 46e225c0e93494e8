"""Has diffusion models denoise a seeded latent at several timesteps, under a seeded prompt."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from weighbridge.quality.probes.measurements import Cosines
from weighbridge.quality.probes.trial import Arguments, Measurement, Trial
from weighbridge.runner.models import Model

_NOISE_LEVELS = (0.95, 0.7, 0.4, 0.1)
_SIDE = 16
"""This is the latent's height and width, where the model leaves them free."""

_PROMPT_TOKENS = 16


class _Step:
    """A step makes the inputs of one denoising pass. The same calls give the same tensors."""

    def __init__(self, config: Any, level: float, device: torch.device) -> None:
        self.config, self._level, self._device = config, level, device
        self._random = torch.Generator().manual_seed(0)

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(1, *shape, generator=self._random).to(self._device)

    def latent(self, *shape: int) -> torch.Tensor:
        """Returns noise mixed with a signal that changes slowly along the last axis."""
        signal = self.noise(*shape).cumsum(-1) / math.sqrt(shape[-1])
        return self._level * self.noise(*shape) + (1 - self._level) * signal

    def full(self, value: float, *shape: int) -> torch.Tensor:
        return torch.full((1, *shape), value, device=self._device)

    def time(self, steps: int = 1000) -> torch.Tensor:
        return self.full(self._level * steps)

    def prompt(self, width: int) -> torch.Tensor:
        return self.noise(_PROMPT_TOKENS, width)

    def guidance(self) -> torch.Tensor | None:
        return self.full(3.5) if self.config.get("guidance_embeds") else None

    def positions(self, axes: int) -> Arguments:
        places = torch.arange(_SIDE**2, device=self._device)
        image = torch.zeros(_SIDE**2, axes, device=self._device)
        image[:, 1:2], image[:, 2:3] = (places // _SIDE)[:, None], (places % _SIDE)[:, None]
        return {"img_ids": image, "txt_ids": image.new_zeros(_PROMPT_TOKENS, axes)}


def _patches(step: _Step, prompt_width: int, steps: int) -> Arguments:
    return {
        "hidden_states": step.latent(step.config.in_channels, _SIDE**2).mT,
        "encoder_hidden_states": step.prompt(prompt_width),
        "timestep": step.time(steps),
    }


def _flux2(step: _Step) -> Arguments:
    patches = _patches(step, step.config.joint_attention_dim, 1)
    return patches | step.positions(len(step.config.axes_dims_rope)) | {"guidance": step.guidance()}


def _flux(step: _Step) -> Arguments:
    return _flux2(step) | {"pooled_projections": step.noise(step.config.pooled_projection_dim)}


def _qwen_image(step: _Step) -> Arguments:
    shapes = [[(1, _SIDE, _SIDE)]]
    return _patches(step, step.config.joint_attention_dim, 1) | {"img_shapes": shapes}


def _image(step: _Step, prompt_width: int) -> Arguments:
    side = min(2 * _SIDE, step.config.sample_size)
    return {
        "hidden_states": step.latent(step.config.in_channels, side, side),
        "encoder_hidden_states": step.prompt(prompt_width),
        "timestep": step.time(),
    }


def _sd3(step: _Step) -> Arguments:
    pooled = step.noise(step.config.pooled_projection_dim)
    return _image(step, step.config.joint_attention_dim) | {"pooled_projections": pooled}


def _pixart(step: _Step) -> Arguments:
    sizes = {"resolution": step.full(256.0, 2), "aspect_ratio": step.full(1.0, 1)}
    width = step.config.caption_channels or step.config.cross_attention_dim
    return _image(step, width) | {"added_cond_kwargs": sizes}


def _sana(step: _Step) -> Arguments:
    return _image(step, step.config.caption_channels) | {"guidance": step.guidance()}


def _dit(step: _Step) -> Arguments:
    side = step.config.sample_size
    latent = step.latent(step.config.in_channels, side, side)
    return {"hidden_states": latent, "timestep": step.time(), "class_labels": step.full(0)}


def _unet(step: _Step) -> Arguments:
    latent = step.latent(step.config.in_channels, 2 * _SIDE, 2 * _SIDE)
    return {"sample": latent, "timestep": step.time()}


def _z_image(step: _Step) -> Arguments:
    return {
        "x": list(step.latent(step.config.in_channels, 1, _SIDE, _SIDE)),
        "t": step.time(1),
        "cap_feats": list(step.prompt(step.config.cap_feat_dim)),
    }


def _video(step: _Step, prompt_width: int) -> Arguments:
    return {
        "hidden_states": step.latent(step.config.in_channels, 2, _SIDE, _SIDE),
        "encoder_hidden_states": step.prompt(prompt_width),
        "timestep": step.time(),
    }


def _hunyuan_video(step: _Step) -> Arguments:
    return _video(step, step.config.text_embed_dim) | {
        "encoder_attention_mask": step.full(True, _PROMPT_TOKENS),
        "pooled_projections": step.noise(step.config.pooled_projection_dim),
        "guidance": step.guidance(),
    }


def _cogvideo(step: _Step) -> Arguments:
    config = step.config
    return {
        "hidden_states": step.latent(2, config.in_channels, _SIDE, _SIDE),
        "encoder_hidden_states": step.noise(config.max_text_seq_length, config.text_embed_dim),
        "timestep": step.time(),
        "ofs": step.full(2.0) if config.ofs_embed_dim else None,
    }


def _ltx_video(step: _Step) -> Arguments:
    sizes = {"num_frames": 1, "height": _SIDE, "width": _SIDE}
    mask = {"encoder_attention_mask": step.full(1.0, _PROMPT_TOKENS)}
    return _patches(step, step.config.caption_channels, 1000) | sizes | mask


ARGUMENTS: dict[str, Callable[[_Step], Arguments]] = {
    "CogVideoXTransformer3DModel": _cogvideo,
    "DiTTransformer2DModel": _dit,
    "Flux2Transformer2DModel": _flux2,
    "FluxTransformer2DModel": _flux,
    "HunyuanVideoTransformer3DModel": _hunyuan_video,
    "LTXVideoTransformer3DModel": _ltx_video,
    "PixArtTransformer2DModel": _pixart,
    "QwenImageTransformer2DModel": _qwen_image,
    "SD3Transformer2DModel": _sd3,
    "SanaTransformer2DModel": _sana,
    "UNet2DModel": _unet,
    "WanTransformer3DModel": lambda step: _video(step, step.config.text_dim),
    "ZImageTransformer2DModel": _z_image,
}


class DiffusionProbe:
    def suits(self, model_class: Any) -> bool:
        return model_class.__name__ in ARGUMENTS

    def measure(self, trial: Trial) -> Measurement:
        cosines = Cosines()
        for level in _NOISE_LEVELS:
            cosines.add(*trial.on_both(partial(_denoise, trial.models[0].module.config, level)))
            trial.advance(1 / len(_NOISE_LEVELS))
        account = f"It denoised a seeded latent at {len(_NOISE_LEVELS)} timesteps."
        return cosines.measurement("denoising", account)


def _denoise(config: Any, level: float, model: Model) -> list[torch.Tensor]:
    """Runs one step. Both models get the inputs that the reference's config calls for."""
    module = model.module
    arguments = ARGUMENTS[type(module).__name__](_Step(config, level, model.loader.device))
    return [module(**arguments, return_dict=False)[0][0].reshape(1, -1)]
