"""Learns one class's facts: it guesses them from one build, and tries to refute them with others.

A setting whose change refutes a fact becomes a guard of that fact. So does a setting that cannot
be varied, such as a string, for the facts of the modules that read it.
"""

import copy
import dataclasses
import random
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version

import diffusers
import torch
import transformers
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming

from scripts.class_facts.tracing import (
    Traced,
    build,
    default_settings,
    make_config,
    parts_of,
    plain,
)
from weighbridge.families.catalog import DIFFUSION
from weighbridge.families.class_facts import (
    INDEX,
    LABELS,
    UNKNOWN,
    ClassFacts,
    Fact,
    Settings,
    part_of,
    path_of,
    paths_in,
    unnumbered,
)
from weighbridge.families.class_fit import LoadedNames

_DEPTH = re.compile(r"(\w+_)?(layers?|depth|blocks)")
_EXPERTS = re.compile(r"(moe_)?(num|n)_(\w+_)?experts")
# These decide no tensor, though constructors read them.
_UNRELATED = re.compile(
    r"rope_parameters|rope_scaling|id2label|label2id|auto_map|\w+_token_id|architectures"
)
_COUNTED = re.compile(r"(_dim|_size|_rank|_window|_heads|_experts|_channels)$")
_HEADS = {"head_dim": 96, "num_key_value_heads": 8}
_MAX_TENSORS = 700
_MIXED_BUILDS = 12
_LABELS = 37


def learn(model_class):
    deep = with_tying(default_settings(model_class), False)
    if "backbone_config" in deep:
        raise ValueError("its sizes follow its backbone's outputs, which are not studied")
    # Some classes cannot be built from their own defaults, which leave these out.
    unset = {key: value for key, value in _HEADS.items() if deep.get(key, value) is None}
    first = build_or_none(model_class, shrunk(deep), notes_readers=True)
    first = first or build_or_none(model_class, shrunk(deep | unset), notes_readers=True)
    first = first or build(model_class, deep, notes_readers=True)
    first.namings = [first.loaded_shapes(), first.saved_shapes()]
    known = study(model_class, first, deep)
    # Many classes take a `head_dim` that their configs do not declare, and real configs set one.
    for path in [p for p, v in known.studied.items() if p.endswith("head_dim") and v is None]:
        settings = changed(first.settings, path, 48)
        if second := build_or_none(model_class, settings, notes_readers=True):
            more = study(model_class, second, deep)
            facts = [fact for fact in more.facts if path in paths_in(fact.formula)]
            known = replace(known, facts=[*known.facts, *facts])
    return trimmed(replace(known, relatives=dict(relatives(known, model_class, first))))


def study(model_class, first, deep):
    known = describe(model_class, first)
    guesses = guess(known, first)
    first_names, trials = set(known.names), list(vary(known, model_class, first, deep))
    variations = defaultdict(list)
    for path, other, built in trials:
        variations[path].append(other)
        known.names.update(map(unnumbered, built.namings[0]))
    guesses += [*companions(guesses, [first, *(built for _, _, built in trials)])]
    guesses += [Fact("unused", name) for name in sorted(known.names - first_names)]
    guards = {number: set() for number in range(len(guesses))}

    def guard_parts(guard, modules):
        prefixes = prefixes_of(modules, first.model)
        for number in guards:
            if is_inside(guesses[number].name, prefixes):
                guards[number].add(guard)

    for number in refuted_by(known, guesses, first):
        del guards[number]
    for path, _, built in trials:
        for number in refuted_by(known, guesses, built) & guards.keys():
            guards[number].add(path)
    for path, value in known.studied.items():
        if path.endswith("model_type"):
            continue
        if isinstance(value, list) and {type(entry) for entry in value} == {str}:
            guard_parts(f"{path}[]", first.readers[path])
        elif not variations.get(path) or is_stuck(value, variations[path]):
            guard_parts(path, first.readers[path])
        elif isinstance(value, list) and [] not in variations[path]:
            # Its length may be that of a list of modules.
            lists = lists_of_length(len(value), first.readers[path])
            for prefix in prefixes_of(lists, first.model):
                for number in guards:
                    fact = guesses[number]
                    entry = "".join(fact.name.split(".")[len(prefix) :][:1])
                    if fact.kind == "needed" and entry.isdigit() and is_inside(fact.name, [prefix]):
                        guards[number].add(path)
    for prefix, part in interchangeable_parts(first):
        holders = [m for m in first.model.modules() if getattr(m, "config", None) is part]
        guard_parts(f"{prefix}model_type", holders or [first.model])

    # A formula may match a size by chance, unless it went on matching as its settings changed.
    tried = [n for n in guards if all(variations.get(p) for p in paths_in(guesses[n].formula))]
    facts = best([replace(guesses[number], guards=sorted(guards[number])) for number in tried])
    for path, other, built in trials:
        if type(other) is bool and known.studied[path] is (not other):
            facts += needed_under_flag(known, facts, path, built, first_names)
    chance = random.Random(0)
    for _ in range(_MIXED_BUILDS):
        settings = first.settings
        for path in chance.sample(sorted(variations), min(4, len(variations))):
            settings = changed(settings, path, chance.choice(variations[path]))
        if built := build_or_none(model_class, settings):
            wrong = refuted_by(known, facts, built)
            facts = [fact for number, fact in enumerate(facts) if number not in wrong]
    return replace(known, facts=facts)


def vary(known, model_class, first, deep):
    """Yields each setting's path with another value, and the build that has that value."""
    for path, value in known.studied.items():
        others = other_values(path, value, Settings(known, deep).value(path))
        for other in () if path.endswith("model_type") else others:
            settings = changed(first.settings, path, other)
            built = build_or_none(model_class, settings, (path, other))
            # A list may have had the length of the layers by chance.
            if not built and (alone := changed(first.settings, path, other, False)) != settings:
                built = build_or_none(model_class, alone, (path, other))
            if built:
                built.model = None
                yield path, other, built


def lists_of_length(length, holders):
    modules = (module for holder in holders for module in holder.modules())
    return [m for m in modules if isinstance(m, torch.nn.ModuleList) and abs(len(m) - length) < 2]


def needed_under_flag(known, facts, path, built, first_names):
    """Returns the biases that the flag's other value adds, each under its weight's guards."""
    added = set(map(unnumbered, built.namings[0])) - first_names
    guesses = [
        replace(fact, name=bias, guards=[*fact.guards, f"!{path}"])
        for fact in facts
        if fact.kind == "needed" and fact.name.endswith(".weight") and path not in fact.guards
        if unnumbered(bias := fact.name.removesuffix("weight") + "bias") in added
    ]
    wrong = refuted_by(known, guesses, built)
    return [fact for number, fact in enumerate(guesses) if number not in wrong]


def relatives(known, model_class, first):
    """Yields each other class of the family, with how it differs from the studied one."""
    labels = {"id2label": {str(number): str(number) for number in range(_LABELS)}, "label2id": {}}
    for name in sorted(classes_of(first.settings.get("model_type")) - {model_class.__name__}):
        built = None
        with suppress(Exception):
            built = build_or_none(getattr(transformers, name), first.settings | labels)
        if built is None:
            continue
        state = built.model.state_dict()
        shapes = {known.loaded_name(each): tuple(value.shape) for each, value in state.items()}
        refuted = {part_of(known.facts[n].name) for n in refuted_by(known, known.facts, built)}
        lacks = refuted | {*map(part_of, known.names)} - {*map(part_of, shapes)}
        adds = {n for n in map(unnumbered, shapes) if n not in known.names or part_of(n) in lacks}
        # Only a head's last layer is sure to be there, whatever the settings.
        path, size = (
            ("vocab_size", first.settings.get("vocab_size")) if "CTC" in name else (LABELS, _LABELS)
        )
        heads = [n for n in sorted(adds) if shapes.get(n, ())[:1] == (size,)]
        facts = [fact for n in heads for fact in (["needed", n, path], ["size", n, path])]
        yield name, {"lacks": sorted(lacks), "adds": sorted(adds), "facts": facts}


def classes_of(family):
    mappings = vars(transformers.models.auto.modeling_auto)
    named = (each.get(family, ()) for key, each in mappings.items() if key.endswith("_NAMES"))
    return {name for each in named for name in ([each] if type(each) is str else each)}


def is_stuck(value, others):
    """Returns whether no build had other entries in this list, so nothing shows their effect."""
    return (
        isinstance(value, list)
        and not any(set(other) - set(value) - {0} for other in others)
        and bool(value)
    )


def interchangeable_parts(built):
    """Yields the configs inside a config that may be of any family, as LLaVA's language model."""
    parts = dict(parts_of(built.model.config))
    for prefix, part in parts.items():
        for key, config_class in getattr(part, "sub_configs", {}).items():
            if config_class is transformers.AutoConfig and f"{prefix}{key}." in parts:
                yield f"{prefix}{key}.", parts[f"{prefix}{key}."]


def build_or_none(*arguments, **options):
    with suppress(Exception):
        built = build(*arguments, **options)
        built.namings = [built.loaded_shapes()]
        if options or built.has_joinings():
            built.namings.append(built.saved_shapes())
        return built


def refuted_by(known, facts, built):
    settings = Settings(known, built.settings)
    views = [LoadedNames(known, shapes, is_tied=False) for shapes in built.namings]
    return {
        number
        for number, fact in enumerate(facts)
        if settings.applies(fact) and any(any(view.misfits(fact, settings)) for view in views)
    }


def with_tying(settings, is_tied):
    inner = {k: with_tying(v, is_tied) for k, v in settings.items() if isinstance(v, dict)}
    tying = {"tie_word_embeddings": is_tied} if "tie_word_embeddings" in settings else {}
    return settings | inner | tying


def shrunk(settings):
    """Returns the settings with few layers and experts, but with every kind of layer."""
    for key, value in list(settings.items()):
        if isinstance(value, dict):
            settings = settings | {key: shrunk(value)}
        elif type(value) is int and _EXPERTS.fullmatch(key):
            settings = settings | {key: min(value, 4)}
        elif type(value) is int and _DEPTH.fullmatch(key):
            lists = [v for v in settings.values() if isinstance(v, list) and len(v) == value]
            kinds = [each.index(kind) + 1 for each in lists for kind in each if type(kind) is str]
            settings = changed(settings, key, min(value, max([4, *kinds])))
    return settings


def changed(settings, path, value, lists_follow=True):
    """A list with an entry for each layer follows a change in the number of layers."""
    key, _, rest = path.partition(".")
    if rest:
        return settings | {key: changed(settings[key], rest, value, lists_follow)}
    settings, old = dict(settings), settings.get(key)
    if lists_follow and _DEPTH.fullmatch(key) and type(old) is type(value) is int and old:
        for name, entries in settings.items():
            if isinstance(entries, list) and len(entries) == old:
                settings[name] = [entries[place % old] for place in range(value)]
    return settings | {key: value}


def other_values(path, value, default):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        deep = [default] if type(default) is int and _DEPTH.fullmatch(path.split(".")[-1]) else []
        usual = [2 * value, value // 2, 0, None] if value > 0 else [1, 2]
        return [other for other in dict.fromkeys(usual + deep) if other != value]
    if isinstance(value, float):
        return [0.0 if value else 0.5, None]
    if isinstance(value, list) and all(type(entry) is int for entry in value):
        others = [2 * entry + 2 for entry in value] or [0], value[:-1], value[:1], [0, *value], []
        return [other for other in others if other != value]
    if isinstance(value, list) and all(type(entry) is str for entry in value):
        return [other for other in (value[::-1], value[:-1]) if other != value]
    if value is None and _COUNTED.search(path):
        return [1, 48]
    if isinstance(value, str) and value in transformers.activations.ACT2FN:
        return [other for other in ("relu", "gelu", "swiglu", "geglu") if other != value]
    return []


def prefixes_of(modules, model):
    found = {id(module) for module in modules}
    named = model.named_modules(remove_duplicate=False)
    return [name.split(".") if name else [] for name, module in named if id(module) in found]


def is_inside(name, prefixes):
    words = name.split(".")
    return any(
        len(prefix) <= len(words)
        and all(word in (part, INDEX) for part, word in zip(prefix, words, strict=False))
        for prefix in prefixes
    )


def guess(known, built):
    """Returns every fact that one build suggests, with each formula that gives a size."""
    loaded = built.loaded_shapes()
    if len(loaded) > _MAX_TENSORS:
        raise ValueError("too large to study")
    formulas_of = {
        size: [each for each in formulas if set(paths_in(each)) <= known.studied.keys()]
        for size, formulas in built.formulas.items()
    }
    parts = {known.loaded_name(name): shape for name, shape in built.saved_shapes().items()}
    shapes = {name: shape for name, shape in parts.items() if known.joined(name)} | loaded
    numbers = defaultdict(set)
    for words in (name.split(".") for name in shapes):
        for place, word in enumerate(words):
            if word.isdigit():
                numbers[".".join(words[:place])].add(int(word))

    def counts(prefix):
        formulas = formulas_of.get(len(numbers[prefix]), [])
        is_whole = prefix and max(numbers[prefix]) == len(numbers[prefix]) - 1
        return [f for f in formulas if is_whole and any(map(is_count, paths_in(f)))]

    def general(name):
        words = name.split(".")
        return ".".join(
            INDEX if word.isdigit() and counts(".".join(words[:place])) else word
            for place, word in enumerate(words)
        )

    facts = [Fact("count", general(name), each) for name in numbers for each in counts(name)]
    lists = {general(name).rpartition(INDEX)[0] for name in loaded}
    optional = getattr(built.model, "_keys_to_ignore_on_load_missing", None) or ()
    for name, shape in shapes.items():
        is_needed = name in loaded or general(name).rpartition(INDEX)[0] not in lists
        if is_needed and not any(re.search(p, name) for p in optional):
            facts.append(Fact("needed", general(name)))
        if known.loaded_name(name) != name or name in known.joined(name):
            continue  # No other build would show its size, and so none could refute it.
        for axis, size in enumerate(shape):
            formulas = [size, *formulas_of.get(size, [])]
            facts += [Fact("size", general(name), formula, axis) for formula in formulas]
    return list({repr(fact): fact for fact in facts}.values())


def companions(guesses, builds):
    """Yields a fact for each tensor that only some layers have, beside one that goes with it."""
    needed = {unnumbered(f.name): f.name for f in guesses if f.kind == "needed" and INDEX in f.name}
    layers_of, layers_in = defaultdict(set), defaultdict(set)
    for number, built in enumerate(builds):
        for name in built.namings[0]:
            if general := needed.get(unnumbered(name)):
                outer = general.rpartition(INDEX)[0]
                layer = number, *name.split(".")[: outer.count(".") + 1]
                layers_of[outer, general].add(layer)
                layers_in[outer].add(layer)
    groups = defaultdict(list)
    for (outer, general), layers in sorted(layers_of.items()):
        if layers != layers_in[outer]:
            groups[frozenset(layers)].append(general)
    for group in groups.values():
        for name, beside in zip(group, [*group[1:], group[0]], strict=True):
            if name != beside:
                yield Fact("needed", name, beside=beside)


def is_count(path):
    key = path.rpartition(".")[2]
    return bool(_DEPTH.fullmatch(key) or _EXPERTS.fullmatch(key))


def best(facts):
    """Keeps one formula for each size: the one that depends least on the studied values."""
    chosen = {}
    for fact in sorted(
        facts, key=lambda f: (len(f.guards), type(f.formula) is not int, len(str(f.formula)))
    ):
        if not set(paths_in(fact.formula)) & set(fact.guards):
            chosen.setdefault((fact.kind, fact.name, fact.axis, fact.beside), fact)
    return [chosen[key] for key in sorted(chosen)]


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
        main_input=model.main_input_name,
        body=model.base_model_prefix,
        shares_body=not (model.config.is_encoder_decoder or model.config.sub_configs),
        tied=build(model_class, with_tying(settings, True)).model.all_tied_weights_keys,
        studied={p: v for p, v in studied.items() if not (type(v) is dict and "model_type" in v)},
    )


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


def studied_classes():
    """Returns each family's fullest class, by the family's name."""
    auto = transformers.models.auto.modeling_auto
    names = {}
    for mapping in (
        auto.MODEL_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ):
        names |= {
            family: (transformers, name) for family, name in mapping.items() if type(name) is str
        }
    others = ("DiTTransformer2DModel", "SanaTransformer2DModel", "UNet2DModel")
    return names | {name: (diffusers, name) for name in (*DIFFUSION, *others)}
