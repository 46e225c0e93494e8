"""Reads off a class what needs no guess: its names, defaults and loader's rules."""

import copy
import dataclasses
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import diffusers
import torch
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming

from scripts.class_facts.tracing import (
    Traced,
    build,
    default_settings,
    make_config,
    parts_of,
    plain,
)
from scripts.class_facts.varying import with_tying
from weighbridge.families.class_facts import (
    UNKNOWN,
    ClassFacts,
    Settings,
    path_of,
    paths_in,
    unnumbered,
)

# These decide no tensor, though constructors read them.
_UNRELATED = re.compile(
    r"rope_parameters|rope_scaling|id2label|label2id|auto_map|\w+_token_id|architectures"
)


def describe(model_class, built):
    """Returns all that is known of the class before any fact has been guessed."""
    model, settings = built.model, built.settings
    is_diffusers = issubclass(model_class, diffusers.ModelMixin)
    keeps = "_keep_in_fp32_modules" if is_diffusers else "_keep_in_fp32_modules_strict"
    known = ClassFacts(
        name=model_class.__name__,
        library_version=version("diffusers" if is_diffusers else "transformers"),
        ignored=sorted(model._keys_to_ignore_on_load_unexpected or ()),
        float32=sorted(getattr(model, keeps) or ()),
        names=set(map(unnumbered, model.state_dict())),
        not_linear=sorted(
            {
                unnumbered(f"{name}.weight")
                for name, module in model.named_modules()
                if getattr(getattr(module, "weight", None), "ndim", 0) == 2
                and not isinstance(module, torch.nn.Linear)
            }
        ),
    )
    if is_diffusers:
        return replace(known, defaults=default_settings(model_class), studied=settings)
    known = replace(known, **naming(built), **defaults(model_class, built))
    parts = (known.renamed(name) for name in built.saved_shapes())
    known.names.update(unnumbered(name) for name in parts if known.joined(name))
    values = Settings(known, settings)
    types = [f"{prefix}model_type" for prefix, _ in parts_of(model.config)]
    studied = {
        path: None if values.written(path) is UNKNOWN else values.written(path)
        for path in [*built.readers, *types]
        if path in known.defaults or values.written(path) is not UNKNOWN
        if not _UNRELATED.fullmatch(path.rpartition(".")[2])
    }
    return replace(
        known,
        stacks=form_of_stacks(model),
        main_input=model.main_input_name,
        body=model.base_model_prefix,
        shares_body=not (model.config.is_encoder_decoder or model.config.sub_configs),
        tied=build(model_class, with_tying(settings, True)).model.all_tied_weights_keys,
        studied={p: v for p, v in studied.items() if not (type(v) is dict and "model_type" in v)},
    )


def form_of_stacks(model):
    """Returns how the class's experts lie in their stacks, if they all say so and agree."""
    keys = ("is_transposed", "is_concatenated")
    forms = [
        {key: getattr(module, key) for key in keys}
        for module in model.modules()
        if all(hasattr(module, key) for key in keys)
    ]
    return forms[0] if forms and all(form == forms[0] for form in forms) else None


def defaults(model_class, built):
    """Returns the value of each setting that config.json leaves out, where that is certain."""
    found = {"defaults": {}, "derived": {}, "aliases": defaultdict(list)}
    for prefix, part in parts_of(built.model.config):
        fields = {field.name: field.default for field in dataclasses.fields(part)}
        for alias, key in part.attribute_map.items():
            found["aliases"][prefix + key].append(alias)
        keys = {path.removeprefix(prefix) for path in built.readers if path.startswith(prefix)}
        for key in {key for key in keys if "." not in key} | {"tie_word_embeddings", "model_type"}:
            if key not in vars(part) and not hasattr(type(part), key):
                found["defaults"][prefix + key] = None
            elif key in fields or key == "model_type":
                with suppress(Exception):
                    config = make_config(model_class, without(built.settings, prefix + key))
                    value = getattr(dict(parts_of(config))[prefix], key)
                    if isinstance(value, Traced):
                        found["derived"][prefix + key] = value.formula
                    elif key == "model_type" or plain(value) == plain(fields[key]):
                        found["defaults"][prefix + key] = plain(value)
    # Two settings that stand in for each other would never be evaluated.
    derived = found["derived"]
    circular = {
        p for p, f in derived.items() if any(p in paths_in(derived.get(q, 0)) for q in paths_in(f))
    }
    found["derived"] = {path: formula for path, formula in derived.items() if path not in circular}
    return found


def without(settings, path):
    settings = copy.deepcopy(settings)
    *parents, key = path.split(".")
    part = settings
    for parent in parents:
        part = part[parent]
    part.pop(key, None)
    return settings


def naming(built):
    """Returns the loader's rules for names, as patterns for `re.sub`."""
    renamings, joinings = [], []
    for rule in built.conversions():
        scope = ""
        if rule.scope_prefix is not None:
            inner = re.escape(f"{rule.scope_prefix}.") if rule.scope_prefix else ""
            body = re.escape(f"{rule.base_model_prefix}.") if rule.base_model_prefix else ""
            scope = f"(?>{body}{inner}|{inner})"
        for source in sorted(rule.source_patterns, key=len, reverse=True):
            source = source.replace("*.", r".*\.") + r"(?!\w)" * source[-1].isalnum()
            before = scope if source.startswith("^") else f"{scope}.*?"
            # The rule's own group becomes the second, after all that stands before the match.
            pattern = f"^({before})(?:{source.removeprefix('^')})"
            targets = [r"\g<1>" + each.replace(r"\1", r"\g<2>") for each in rule.target_patterns]
            if isinstance(rule, WeightConverter):
                joinings.append([pattern, targets])
            elif type(rule) in (WeightRenaming, PrefixChange):
                renamings.append([pattern, targets[0]])
    return {"renamings": renamings, "joinings": joinings}


def trimmed(known):
    """Drops the settings that no fact mentions, but for the defaults of diffusers' classes."""
    guards = {path_of(guard) for fact in known.facts for guard in fact.guards}
    formulas = [*(fact.formula for fact in known.facts), *known.derived.values()]
    used = guards | {path for formula in formulas for path in paths_in(formula)}
    return replace(
        known,
        studied={path: known.studied[path] for path in guards},
        defaults={
            p: v
            for p, v in known.defaults.items()
            if p in used or "tie_word" in p or not known.main_input
        },
        aliases={path: names for path, names in known.aliases.items() if path in used},
    )
