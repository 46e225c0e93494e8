"""What a plan and a report say of each runtime that could serve the result."""

from typing import Literal

from weighbridge.contract.document import Document

RuntimeName = Literal["vllm", "sglang", "tensorrt-llm", "transformers"]
RuntimeStatus = Literal["loads", "refuses", "misreads", "unknown"]


class Runtime(Document):
    name: str
    """`vllm`, `sglang`, `tensorrt-llm` or `transformers`, or `diffusers` for its models."""

    version: str
    """The release that was tested or read. Others may differ."""

    status: RuntimeStatus
    """`refuses` is an error as it loads. `misreads` is a wrong model, with no error."""

    basis: Literal["tested", "read"]
    """`tested` if its own loader was run on a tiny model of this class with these options."""

    message: str
    """Why it does not load and what would, or what to know where it does."""

    snippet: str | None = None
    """The Python or the shell command that loads the result. Null unless it loads."""
