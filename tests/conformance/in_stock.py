"""Runs a snippet as it is printed, in stock transformers or diffusers, and reads its model."""

import io
import warnings
from contextlib import redirect_stderr, redirect_stdout
from functools import lru_cache

import diffusers
import torch
import transformers

from tests.conformance.parameters import held_by, judged

warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def describe():
    """Our own facts say which classes these have."""
    return {library.__name__: (library.__version__, []) for library in (transformers, diffusers)}


def judge(output):
    found = {}

    def load_output():
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), torch.no_grad():
            exec(output.snippet, found)
            _call_once(found)
        return held_by(found["model"])

    # A library that decodes the weights as it loads them has no use for the inputs' scales.
    return judged(output, load_output, lambda: _source(type(found["model"]), output.source), False)


def _call_once(found):
    """Makes the call that a snippet leaves to the user, as it needs a picture or latents."""
    model = found["model"]
    if isinstance(model, diffusers.ModelMixin):
        latents, text = torch.randn(1, 4, 8), torch.randn(1, 3, 128)
        places = {"img_ids": torch.zeros(4, 3), "txt_ids": torch.zeros(3, 3)}
        inputs = latents, text, text[:, 0], torch.tensor([0.5])
        assert model(*(x.to(model.dtype) for x in inputs), **places).sample.isfinite().all()
    elif getattr(model, "main_input_name", None) == "pixel_values":
        side = model.config.image_size
        assert model(torch.randn(1, 3, side, side, dtype=model.dtype))[0].isfinite().all()


@lru_cache(maxsize=1)
def _source(model_class, folder):
    with redirect_stderr(io.StringIO()):
        return held_by(getattr(model_class, "from_pretrained", model_class)(str(folder)))
