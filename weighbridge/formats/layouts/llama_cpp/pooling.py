"""Restores what makes a model an embedder or a reranker."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from weighbridge.checkpoint import Tensor
from weighbridge.checkpoint.embedder import MODULES_NAME
from weighbridge.checkpoint.json_files import json_bytes
from weighbridge.formats.layouts.llama_cpp.facts import Facts
from weighbridge.storage.files import MemoryFile
from weighbridge_kernels.dtypes import F32

SCORES = "cls.output.weight"
_MODES = {1: "mean_tokens", 2: "cls_token", 3: "lasttoken"}  # by llama.cpp's `pooling_type`
_STEPS = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def embedder_files(facts: Facts) -> dict[str, MemoryFile]:
    """Returns sentence-transformers' files, if the model pools its states into an embedding."""
    mode = _MODES.get(facts.metadata.count("pooling_type", 0, least=0))
    if mode is None:
        return {}
    facts.infer("normalizing", True, "it is not stored, and llama.cpp normalizes embeddings")
    modules = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate(_STEPS.items())
    ]
    pooling = {f"pooling_mode_{each}": each == mode for each in _MODES.values()}
    documents: dict[str, Any] = {
        MODULES_NAME: modules,
        "1_Pooling/config.json": {"word_embedding_dimension": facts.sizes["hidden"], **pooling},
    }
    return {name: MemoryFile(name, json_bytes(content)) for name, content in documents.items()}


def scores_repeat_embedding(tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> bool:
    """Qwen's rerankers answer "yes" or "no", and the converter copies those two rows of the head.

    Where the head is the embedding, the model is whole without the copy.
    """
    tokens, table = values.get("tokenizer.ggml.tokens"), tensors.get("token_embd.weight")
    scores = tensors.get(SCORES)
    if not (isinstance(tokens, list) and table and scores and scores.shape == (2, table.cols)):
        return False
    if not (table.is_float and scores.is_float):
        return False
    ids = [tokens.index(word) for word in ("yes", "no") if word in tokens]
    if len(ids) < 2 or max(ids) >= table.rows:
        return False
    rows = np.concatenate([table.read(row, row + 1, F32) for row in ids])
    # The two may be quantized differently. Another head's rows would be far further apart.
    distance = np.linalg.norm(rows - scores.read(dtype=F32))
    return bool(distance < 0.25 * np.linalg.norm(rows))
