"""Runs llama.cpp's own converter."""

import io
import logging
import sys
from contextlib import redirect_stderr

import convert_hf_to_gguf
from conversion.base import TextModel
from conversion.deepseek import DeepseekV32Model

logging.disable(logging.CRITICAL)
# It asks for a setting that transformers 5 no longer shows, before it does just this.
DeepseekV32Model.set_vocab = TextModel._set_vocab_gpt2


def convert(folder, path, splitting, *flags):
    """The converter knows a tokenizer by the hash of its ids, so it is told a tiny one's name."""
    TextModel.get_vocab_base_pre = lambda self, tokenizer: splitting
    sys.argv = ["convert", str(folder), "--outfile", str(path), "--outtype", "bf16", *flags]
    with redirect_stderr(io.StringIO()):  # It draws a progress bar.
        convert_hf_to_gguf.main()
