"""Gives every tensor of an adapter its place in the base model, or refuses the adapter."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from weighbridge.checkpoint import Checkpoint, Config, Tensor
from weighbridge.checkpoint.views import Concatenated, RowRange
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import CheckpointError
from weighbridge.families.catalog import family_of
from weighbridge.families.drafts import draft_tensors
from weighbridge.families.experts import DOWN, GATE_UP, class_form, is_stored_transposed
from weighbridge.families.roles import Role, is_conv1d, module_of, role_of
from weighbridge.families.tying import is_said_to_tie, tied_groups
from weighbridge.formats.layouts.peft import products
from weighbridge.formats.layouts.peft.coverage import left_out
from weighbridge.formats.layouts.peft.places import Places
from weighbridge.formats.layouts.peft.settings import (
    Settings,
    ends_in_any,
    ranks_and_scales,
    unusable,
)
from weighbridge.formats.layouts.peft.views import Added, WithRows

_WRAPPERS = re.compile(r"^base_model\.model\.|(?<![^.])(_orig_mod|modules_to_save|default)\.")
_ORIGINAL = re.compile(r"(?<=\.)(base_layer|token_adapter|original_module)\.")
_OWN_PART = re.compile(
    r"(?P<module>.+?)(?P<depth>(\.base_layer)*)\.(?P<part>lora_[AB]\.weight|lora_B\.bias"
    r"|lora_embedding_[AB]|lora_magnitude_vector|token_adapter\.trainable_tokens_delta)"
    r"(\.weight|\.default)?"
)
_PAIRS = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))
_TOKENS = "token_adapter.trainable_tokens_delta"
_STACKS = (GATE_UP, "up_proj", DOWN)  # in the order in which classes have them
_HEADS = dict.fromkeys(
    ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"), ("classifier", "score", "qa_outputs")
)
_STACKS_AS_LINEAR_SINCE = "0.19"

Parts = dict[str, Tensor]


class Merge(NamedTuple):
    merged: Checkpoint
    unadapted: Checkpoint
    """This is the base model, with the adapter's new tokens, so that both can be compared."""


def merge(base: Checkpoint, uri: str, settings: Settings, tensors: Mapping[str, Tensor]) -> Merge:
    return _Merger(base, uri, settings).merge(tensors)


class _Merger:
    def __init__(self, base: Checkpoint, uri: str, settings: Settings) -> None:
        self.uri, self.settings = uri, settings
        self.ties = _ties(base)
        """Each tied head has its embedding. Until the end, the head is a tensor like any other."""
        heads = {head: _named(head, base.tensors[table]) for head, table in self.ties.items()}
        self.stored, self.base = base, replace(base, tensors={**base.tensors, **heads})
        self.places = Places(self.base)
        self.changed: dict[str, Tensor] = {}
        self.apart: set[str] = set()
        """These changed by themselves, and not together with a tensor that they are tied to."""
        self.adapted: dict[str, str] = {}
        """Each stored tensor that has a LoRA has the adapter's name for its module here."""

    def merge(self, tensors: Mapping[str, Tensor]) -> Merge:
        modules: dict[str, dict[int, Parts]] = defaultdict(lambda: defaultdict(dict))
        copies: dict[str, Tensor] = {}
        for tensor in tensors.values():
            name = _WRAPPERS.sub("", tensor.name)
            if 0 in tensor.shape:
                problem = f"has an empty {tensor.name}; gather a sharded model before you save it"
                raise unusable(self.uri, problem)
            if own := _OWN_PART.fullmatch(name):
                modules[own["module"]][own["depth"].count(".")][own["part"]] = tensor
            elif _is_copy(name, self.settings.modules_to_save):
                copies[name] = tensor
            else:
                self._replace(name, tensor)
        for head, table in self.ties.items():
            if table in self.changed:
                self.changed.setdefault(head, _named(head, self.changed[table]))
        # PEFT trains a copy of each module to save, which is tied to nothing.
        self.apart |= {self._replace(name, tensor) for name, tensor in copies.items()}
        # Where several parameters of a module have a LoRA, the first lies innermost.
        targets = {
            name: parts
            for module, nested in modules.items()
            for name, parts in self._targets(module, [nested[n] for n in sorted(nested)[::-1]])
        }
        self._add_products(targets)
        self._require_every_layer()
        return self._result()

    def _current(self, name: str) -> Tensor:
        return self.changed.get(name) or self.base.tensors[name]

    def _misfit(self, problem: str) -> CheckpointError:
        named = self.settings.base_model_name_or_path
        cure = f"its config names {named[:200]!r}" if named else "its config names none"
        return CheckpointError(
            ErrorCode.WRONG_BASE_MODEL,
            f"adapter: {self.uri} does not fit {self.base.uri}: {problem}; set `source` to the "
            f"model that it was trained on ({cure})",
        )

    def _unused(self, tensor: Tensor) -> CheckpointError:
        return self._misfit(f"the model has no place for {tensor.name}")

    def _replace(self, name: str, tensor: Tensor) -> str:
        """Takes a tensor that the adapter holds whole, and returns its stored name."""
        stored = self.places.stored(_ORIGINAL.sub("", name))
        is_new = stored is None or self.base.tensors[stored].shape[:1] != tensor.shape[:1]
        is_head = ends_in_any(name.rpartition(".")[0], _HEADS.get(self.settings.task_type or ""))
        if is_new and is_head:
            raise unusable(
                self.uri,
                f"has a head, {tensor.name}, that the source lacks; load the source in the class "
                "and with the labels that it was trained in, save that, and give it as `source`",
            )
        if stored is None:
            raise self._unused(tensor)
        old = self.base.tensors[stored]
        is_by_token = old.shape[:1] == (self.base.setting("vocab_size"),)
        if tensor.shape[is_by_token:] != old.shape[is_by_token:] or len(tensor.shape) != len(
            old.shape
        ):
            raise self._misfit(f"{tensor.name} is {list(tensor.shape)}, not {list(old.shape)}")
        self.changed[stored] = _named(stored, tensor)
        return stored

    def _targets(self, module: str, nested: list[Parts]) -> Iterable[tuple[str, Parts]]:
        """Names what each LoRA of a module changes, as the config's patterns know it."""
        names = (f"{module}.{name}" for name in (*_STACKS, "weight"))
        listed = [name for name in names if ends_in_any(name, self.settings.target_parameters)]
        listed = [name for name in listed if self.places.pieces(name)]
        if len(listed or [module]) != len(nested):
            raise self._unused(next(iter(nested[0].values())))
        return zip(listed or [module], nested, strict=True)

    def _add_products(self, targets: Mapping[str, Parts]) -> None:
        scales, stacks = ranks_and_scales(self.uri, self.settings, list(targets)), []
        for name, parts in targets.items():
            # A dense block's layer can have the name that the experts' stack has in other blocks.
            of_layer = self.places.pieces(f"{name}.weight")
            is_parameter = ends_in_any(name, self.settings.target_parameters) and not of_layer
            pieces = self.places.pieces(name) if is_parameter else of_layer
            if not pieces:
                raise self._unused(next(iter(parts.values())))
            if not is_parameter and len(self.places.parameters(pieces[0].name)) > 1:
                problem = f"changes {name}, which transformers cuts out of {pieces[0].name}"
                raise unusable(self.uri, f"{problem} as it loads; merge it with PEFT")
            found = {self._current(piece.name): piece.expert for piece in pieces}
            first = next(iter(found))
            self.adapted |= dict.fromkeys((piece.name for piece in pieces), name)
            if _TOKENS in parts:
                self._replace_rows(name, first, parts.pop(_TOKENS))
                continue
            is_embedding, product = self._product(parts, *scales[name])
            if product.lengths and self.settings.ensure_weight_tying:
                self._refuse_on_tied(first.name, "DoRA with `ensure_weight_tying`")
            if bias := parts.pop("lora_B.bias", None):
                self._add_bias(name, bias, product.scale)
            if parts:
                raise self._unused(next(iter(parts.values())))
            if is_parameter and not name.endswith(".weight"):
                is_transposed = len(first.shape) == 3 and is_stored_transposed(self.base, first)
                if is_transposed is None:
                    problem = (
                        f"changes {first.name}, whose orientation is not known; merge it with PEFT"
                    )
                    raise unusable(self.uri, problem)
                stacks.append((products.Experts(found, is_transposed), product))
            elif is_embedding:
                self._put([products.into_embedding(first, product)])
            else:
                self._put(products.into_layer(list(found), product, self._is_conv1d(first)))
        is_flipped = bool(stacks) and self._is_flipped(stacks)
        for experts, product in stacks:
            self._put(experts.merged(product, is_flipped))

    def _is_conv1d(self, weight: Tensor) -> bool:
        """PEFT corrects `fan_in_fan_out` layer by layer, and saves only its last value."""
        if family_of(self.base).kind or family_of(self.base).has_conv1d:
            return is_conv1d(self.base, weight.name)
        return self.settings.fan_in_fan_out

    def _put(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.changed[tensor.name] = tensor
            self.apart.add(tensor.name)

    def _product(self, parts: Parts, rank: int, scale: float) -> tuple[bool, products.Product]:
        """Takes a LoRA's parts. Also returns whether they are an embedding's."""
        example = next(iter(parts.values())).name
        pair = next((pair for pair in _PAIRS if set(pair) <= parts.keys()), None)
        if pair is None or self.settings.use_dora != ("lora_magnitude_vector" in parts):
            problem = f"lacks a tensor beside {example}, or its config's `use_dora` is wrong"
            raise unusable(self.uri, f"{problem}; save it again")
        a, b = map(parts.pop, pair)
        if min(len(a.shape), len(b.shape)) < 2 or not (a.is_float and b.is_float):
            raise unusable(self.uri, f"has no matrices of floats at {a.name}; save it again")
        lengths = parts.pop("lora_magnitude_vector", None)
        return pair == _PAIRS[1], products.Product(a, b, rank, scale, lengths, self._misfit)

    def _add_bias(self, module: str, bias: Tensor, scale: float) -> None:
        stored = self.places.stored(f"{module}.bias")
        if stored is None or self._current(stored).shape != bias.shape:
            raise self._unused(bias)
        self._put([Added(self._current(stored), bias, scale)])

    def _replace_rows(self, module: str, table: Tensor, rows: Tensor) -> None:
        places = self.settings.trainable_token_indices
        if isinstance(places, dict):
            if any(ends_in_any(module_of(head), list(places)) for head in self.ties):
                self._refuse_on_tied(table.name, "trainable tokens of the head's own")
            places = next((own for key, own in places.items() if module.endswith(key)), None)
        if not places or rows.shape != (len(places), table.cols):
            problem = f"has `trainable_token_indices` that do not fit {rows.name}; save it again"
            raise unusable(self.uri, problem)
        if not 0 <= min(places) <= max(places) < table.rows:
            raise self._misfit(f"it trains token {max(places)}, and {table.name} has {table.rows}")
        heads = (head for head, tied in self.ties.items() if tied == table.name)
        for name in (table.name, *heads):  # PEFT trains these rows of a tied head too.
            self.changed[name] = WithRows(self._current(name), rows, places)

    def _is_flipped(self, stacks: list[tuple[products.Experts, products.Product]]) -> bool:
        """Square experts go by the others. If all are square, PEFT's release and the class tell."""
        shown = (experts.is_flipped_in(product) for experts, product in stacks)
        if (answer := next((each for each in shown if each is not None), None)) is not None:
            return answer
        form, is_new = class_form(self.base), self.settings.is_at_least(_STACKS_AS_LINEAR_SINCE)
        if form and is_new:
            return form.is_transposed and not form.is_declared
        if form and form.is_transposed and is_new is not None:
            return False
        raise unusable(
            self.uri,
            f"changes only square experts, as in {stacks[0][1].a.name}, and nothing shows which "
            "way round; merge it with the PEFT that trained it",
        )

    def _require_every_layer(self) -> None:
        untouched = self.base.tensors.keys() - self.changed.keys() - draft_tensors(self.base)
        if self.settings.ensure_weight_tying:
            untouched -= {*self.ties, *self.ties.values()}
        lacking = left_out(
            self.uri,
            self.settings,
            self.adapted,
            self.changed,
            sorted(untouched),
            self.places,
        )
        if name := next(lacking, None):
            raise self._misfit(f"it has nothing for {name}, which its config names")

    def _refuse_on_tied(self, name: str, what: str) -> None:
        """PEFT's own merge of these gives another model than the one that was trained."""
        if name in (*self.ties, *self.ties.values()):
            problem = f"has {what} on {name}, which is tied, and no merge gives that model"
            raise unusable(self.uri, f"{problem}; train it on a base whose head is untied")

    def _result(self) -> Merge:
        is_untied = not self.settings.ensure_weight_tying and any(
            {head, table} & self.apart for head, table in self.ties.items()
        )
        tensors = {**self.base.tensors, **self.changed}
        if not is_untied:
            tensors = {name: t for name, t in tensors.items() if name in self.stored.tensors}
            tensors |= {h: _named(h, tensors[t]) for h, t in self.ties.items() if h in tensors}
        values: Config = {"tie_word_embeddings": False} if is_untied else {}
        values |= self._vocabulary(tensors)
        dtypes = {
            n: self.base.original_dtypes.get(n, self.base.tensors[n].dtype) for n in self.changed
        }
        merged = replace(
            self.stored,
            config=self.stored.config and _with_settings(self.stored.config, values),
            tensors=tensors,
            original_dtypes={**self.stored.original_dtypes, **dtypes},
            undecoded=None,
        )
        originals = {name: _resized(self.base.tensors[name], t) for name, t in tensors.items()}
        return Merge(merged, replace(merged, tensors=originals))

    def _vocabulary(self, tensors: Mapping[str, Tensor]) -> Config:
        """Returns the vocabulary's new size, if the adapter has changed it."""
        resized = [t for name, t in tensors.items() if t.shape != self.base.tensors[name].shape]
        if not resized:
            return {}
        size, old = resized[0].shape[0], self.base.setting("vocab_size")
        for tensor in tensors.values():
            is_table = tensor in resized or role_of(tensor) in (Role.EMBEDDING, Role.HEAD)
            if (
                is_table
                and self.base.tensors[tensor.name].shape[0] == old != size != tensor.shape[0]
            ):
                raise unusable(
                    self.uri,
                    f"has {size} tokens in {resized[0].name}, and lacks such a {tensor.name}; "
                    "save it with `save_embedding_layers=True`",
                )
        return {"vocab_size": size}


def _is_copy(name: str, modules_to_save: list[str] | None) -> bool:
    is_inside = any(f".{module}." in f".{name}" for module in modules_to_save or ())
    return is_inside and not _ORIGINAL.search(name)


def _named(name: str, tensor: Tensor) -> Tensor:
    return RowRange(name, tensor.shape, tensor)


def _ties(base: Checkpoint) -> dict[str, str]:
    if not is_said_to_tie(base) or family_of(base).keeps_stored_head:
        return {}
    ties = {}
    for group in tied_groups(base):
        table, *_ = group.values()
        for name, head in list(group.items())[1:]:
            if table and name.endswith(".weight") and "embed_tokens" not in name:
                ties[head.name if head else name] = table.name
    return ties


def _resized(old: Tensor, new: Tensor) -> Tensor:
    """Returns the old tensor in the new one's shape, with that one's further rows."""
    if old.shape == new.shape or len(old.shape) != 2:
        return old if old.shape == new.shape else new
    if new.rows < old.rows:
        return RowRange(old.name, new.shape, old)
    further = RowRange(new.name, (new.rows - old.rows, new.cols), new, old.rows)
    return Concatenated(old.name, [old, further])


def _with_settings(config: Config, values: Config) -> Config:
    if not isinstance(text := config.get("text_config"), dict):
        return config | values
    outer = {key: value for key, value in values.items() if key in config or key != "vocab_size"}
    return config | outer | {"text_config": text | values}
