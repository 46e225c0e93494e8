"""Divides a large model's pass into parts, from its headers alone, with no torch."""

from typing import Literal

from weighbridge.checkpoint import Checkpoint
from weighbridge.contract.document import Document
from weighbridge.families.catalog import architecture_of, generates_tokens
from weighbridge.runner.texts import BATCH_TOKENS

Side = Literal["source", "reference", "candidate", "rounded", "unadapted"]
"""A pass is calibration's, or a check's. `rounded` is the candidate with its inputs rounded."""

WEIGHTS_PER_PART = 400_000_000
"""With one batch, so many weights take one core about ten seconds."""

_MIN_PARTS = 3
# Each part builds the model and stores its states, and the ledger lists all parts.
_MAX_RUNS = 32
_MAX_GROUPS = 8
_BLOCK_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


class Part(Document):
    """A part takes one group of the batches through one run of the blocks."""

    side: Side
    group: int
    groups: int
    run: int
    runs: int

    def stop(self, blocks: int) -> int:
        """Returns how many of the blocks are done after this part."""
        return blocks * (self.run + 1) // self.runs


class Division(Document):
    groups: int
    runs: int
    sides: list[Side]

    def parts(self) -> list[Part]:
        """Returns every lane's first part, then every lane's second, and so on."""
        return [
            Part(side=side, group=group, groups=self.groups, run=run, runs=self.runs)
            for run in range(self.runs)
            for group in range(self.groups)
            for side in self.sides
        ]

    @property
    def lane_sides(self) -> list[Side]:
        """Returns the side of each lane. A lane's parts run one after another."""
        return self.sides * self.groups


def count_blocks(model: Checkpoint) -> int:
    counts = (count for key in _BLOCK_COUNTS if type(count := model.setting(key)) is int)
    # Parts beyond the true count of blocks would have nothing to do, and do no harm.
    return next(counts, _MAX_RUNS if architecture_of(model) else 0)


def divide(model: Checkpoint, tokens: int, sides: list[Side]) -> Division | None:
    """Returns None for a model that is quicker to run in one piece, or has no blocks to run."""
    blocks = count_blocks(model)
    if blocks < 1 or not generates_tokens(model):
        return None
    batches = -(-tokens // BATCH_TOKENS)
    parts = batches * sum(t.rows * t.cols for t in model.tensors.values()) / WEIGHTS_PER_PART
    if parts < _MIN_PARTS or model.setting("is_encoder_decoder"):
        return None
    groups = min(batches, _MAX_GROUPS)
    runs = max(1, min(round(parts / groups), blocks, _MAX_RUNS))
    return Division(groups=groups, runs=runs, sides=sides)
