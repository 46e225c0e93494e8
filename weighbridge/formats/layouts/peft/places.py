"""Finds the stored tensors that an adapter means by the names of a loaded model."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from weighbridge.checkpoint import Checkpoint
from weighbridge.families.class_facts import facts_of
from weighbridge.families.experts import DOWN, EXPERT_NAMES, GATE_UP
from weighbridge.families.fusion import FUSIONS

_PREFIXES = re.compile(r"^((model|language_model|transformer)\.)+")
_EXPERT_LAYER = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_USUAL = dict(zip(EXPERT_NAMES["numbered"][:3], EXPERT_NAMES["usual"][:3], strict=True))
_ORDER = {member: place for members in FUSIONS.values() for place, member in enumerate(members)}


class Piece(NamedTuple):
    """A piece is a stored tensor that holds some rows of a parameter."""

    name: str
    expert: int | None
    """This is its expert, if the parameter is a stack and the piece is not."""


class Places:
    def __init__(self, base: Checkpoint) -> None:
        self._facts = facts_of(base)
        self._stored: dict[str, list[str]] = defaultdict(list)
        self._pieces: dict[str, list[Piece]] = defaultdict(list)
        for name in base.tensors:
            loaded = self._loaded(name)
            for key in self._keys(name):
                self._stored[key].append(name)
            if single := _EXPERT_LAYER.fullmatch(loaded):
                layer = _USUAL.get(single[3], single[3])
                for stack in {layer, DOWN if layer == DOWN else GATE_UP}:
                    self._add_piece(f"{single[1]}.{stack}", Piece(name, int(single[2])))
            elif self._facts:
                for joined in self._facts.joined(loaded):
                    self._add_piece(joined, Piece(name, None))

    def _add_piece(self, parameter: str, piece: Piece) -> None:
        self._pieces[_PREFIXES.sub("", parameter)].append(piece)

    def parameters(self, name: str) -> list[str]:
        """Returns the loaded parameters that a stored tensor goes into."""
        loaded = self._loaded(name)
        return [*(self._facts.joined(loaded) if self._facts else ())] or [loaded]

    def _loaded(self, name: str) -> str:
        return self._facts.loaded_name(name) if self._facts else name

    def _keys(self, name: str) -> Iterable[str]:
        """Adapters of other releases of transformers, or of a model's part, have other prefixes."""
        loaded = self._loaded(name)
        return dict.fromkeys((name, loaded, _PREFIXES.sub("", loaded)))

    def stored(self, parameter: str) -> str | None:
        """Returns the name of the one tensor that is the whole parameter."""
        found = (self._stored.get(key, ()) for key in self._keys(parameter))
        return next((names[0] for names in found if len(names) == 1), None)

    def pieces(self, parameter: str) -> list[Piece]:
        """Returns the tensors that make up the parameter, in the order of their rows."""
        if name := self.stored(parameter):
            return [Piece(name, None)]
        pieces = self._pieces.get(_PREFIXES.sub("", self._loaded(parameter)), [])
        return sorted(pieces, key=lambda p: (p.expert, _ORDER.get(p.name.split(".")[-2], 0)))
