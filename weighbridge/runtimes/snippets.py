"""Writes the lines with which a user loads a checkpoint in a runtime, and first calls it."""

import shlex
from collections.abc import Sequence

from weighbridge.checkpoint import Checkpoint
from weighbridge.checkpoint.side_files import has_tokenizer
from weighbridge.families.catalog import (
    architecture_of,
    family_of,
    generates_tokens,
    has_token_head,
)
from weighbridge.families.class_facts import facts_of
from weighbridge.runtimes.forms import Form

_SERVERS = {
    "vllm": "vllm serve",
    "sglang": "python -m sglang.launch_server --model-path",
    "tensorrt-llm": "trtllm-serve",
}
_FETCH_FIRST = '# First put the files in the folder "model".'


def snippet_for(runtime: str, form: Form, folder: str | None, arguments: Sequence[str]) -> str:
    path, arguments = folder or "model", list(dict.fromkeys(arguments))
    if form.launch_command and runtime == "sglang":
        lines = [f"cd {shlex.quote(path)}", form.launch_command]
    elif runtime in _SERVERS:
        lines = [" ".join([_SERVERS[runtime], shlex.quote(path), *arguments])]
    else:
        lines = _python(runtime, form, path, arguments)
    return "\n".join(lines if folder else [_FETCH_FIRST, *lines])


def _python(library: str, form: Form, path: str, arguments: Sequence[str]) -> list[str]:
    model = form.model
    needs = ["# pip install compressed-tensors"] if "compressed-tensors" in form.traits else []
    if "embedder" in form.traits:
        options = f", model_kwargs=dict({', '.join(arguments)})" if arguments else ""
        body = [
            f"model = SentenceTransformer(path{options})",
            'print(model.encode(["The weighbridge is open."]).shape)',
        ]
    else:
        loading = f"{library}.{_class_name(model)}.from_pretrained"
        body = [f"model = {loading}({', '.join(['path', *arguments])})", *_first_call(model)]
    imports = {
        "torch.": "import torch",
        f"{library}.": f"import {library}",
        "SentenceTransformer": "from sentence_transformers import SentenceTransformer",
    }
    used = [line for mark, line in imports.items() if any(mark in each for each in body)]
    return [*needs, *used, "", f"path = {path!r}", *body]


def _class_name(model: Checkpoint) -> str:
    """Returns a name from our own facts, so that no text from a config becomes code."""
    if (facts := facts_of(model)) is None:
        return "AutoModelForCausalLM" if family_of(model).kind == "causal" else "AutoModel"
    known = (facts.name, *facts.relatives)
    return next((name for name in known if name == architecture_of(model)), facts.name)


def _first_call(model: Checkpoint) -> list[str]:
    facts = facts_of(model)
    main_input = facts.main_input if facts else "input_ids"
    if not has_tokenizer(model.side_files):
        return []
    if main_input == "input_features" and generates_tokens(model):
        return [
            "processor = transformers.AutoProcessor.from_pretrained(path)",
            'inputs = processor([0.0] * 16000, sampling_rate=16000, return_tensors="pt")',
            "tokens = model.generate(**inputs.to(model.dtype), max_new_tokens=8)",
            "print(processor.decode(tokens[0]))",
        ]
    if main_input != "input_ids":
        return []
    inputs = [
        "tokenizer = transformers.AutoTokenizer.from_pretrained(path)",
        'inputs = tokenizer("The capital of France is", return_tensors="pt")',
    ]
    if not has_token_head(_class_name(model)):
        return [*inputs, "print(model(**inputs)[0].shape)"]
    return [*inputs, "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0]))"]
