"""Tells which of a checkpoint's tensors are one and the same when its embeddings are tied."""

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.families.catalog import architecture_of, generates_tokens
from weighbridge.families.class_facts import Settings, facts_of
from weighbridge.families.roles import Role, name_in_tower, role_of

HEAD = "lm_head.weight"


def may_tie(checkpoint: Checkpoint) -> bool:
    if (facts := facts_of(checkpoint)) is None:
        return bool(checkpoint.setting("tie_word_embeddings", True))
    # The T5 family ties its encoder's and decoder's embeddings, whatever the config says.
    is_shared = "shared.weight" in facts.tied.values()
    return is_shared or Settings(facts, checkpoint.config or {}).may_tie()


def is_said_to_tie(checkpoint: Checkpoint) -> bool:
    """Returns whether the config, or else its class's default, calls the head tied."""
    written, facts = checkpoint.setting("tie_word_embeddings"), facts_of(checkpoint)
    if written is None and facts:
        return Settings(facts, checkpoint.config or {}).value("tie_word_embeddings") is True
    return written is True


def tied_groups(checkpoint: Checkpoint) -> list[dict[str, Tensor | None]]:
    """Returns each group's members by their loaded names, the embedding first.

    A member that is not stored is None.
    """
    if (facts := facts_of(checkpoint)) is None:
        tensors = [t for t in checkpoint.tensors.values() if not name_in_tower(t.name)]
        embeddings = [tensor for tensor in tensors if role_of(tensor) is Role.EMBEDDING]
        largest = max(embeddings, key=lambda tensor: tensor.rows, default=None)
        return [{"embedding": largest, HEAD: checkpoint.tensors.get(HEAD)}]
    groups: dict[str, dict[str, Tensor | None]] = {}
    for copy, original in facts.tied.items():
        groups.setdefault(original, {original: None})[copy] = None
    homes = {name: group for group in groups.values() for name in group}
    for name, tensor in checkpoint.tensors.items():
        if ".experts." not in name and (loaded := facts.loaded_name(name)) in homes:
            homes[loaded][loaded] = tensor
    return list(groups.values())


def lacks_head(checkpoint: Checkpoint) -> bool:
    """Returns whether the class that the config names has a head, which is not stored."""
    if not architecture_of(checkpoint) or not generates_tokens(checkpoint):
        return False
    return any(HEAD in group and group[HEAD] is None for group in tied_groups(checkpoint))
