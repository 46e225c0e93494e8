"""Compares configs, generation configs and processors by the values that take effect."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import transformers

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.small_files import PROCESSOR_FILES
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding
from weighbridge.families.catalog import generates_tokens
from weighbridge.families.class_facts import facts_of
from weighbridge.quality.config_values import stop_tokens_differ
from weighbridge.quality.differences import Difference, describe, differences
from weighbridge.quality.vocabulary import GENERATION_NAME, as_ids
from weighbridge.runner.faults import CannotRun, attempt, lacks_library
from weighbridge.runner.processors import load_feature_extractor, load_image_processor

# These are for training, for what a call returns, or about the files. Stop tokens and tied
# heads have checks of their own.
_NO_EFFECT = re.compile(
    r"^_(?!class_name)|dropout|pdrop|drop_path|layerdrop|initializer|init_std|_loss|jitter|dtype|_version$"
    r"|^output_(attentions|hidden_states|router_logits)$|^return_dict$|use_cache|checkpointing"
    r"|^mask_(time|feature)_|^(eos|bos)_token_id$|^pretraining_tp$|^label2id$|^auto_map$"
    r"|^tie_word_embeddings$"
)
_READ_ELSEWHERE = (
    *("model_type", "architectures", "id2label"),
    *("sbert_ce_default_activation_function", "sentence_transformers", "activation_fn"),
)
# Besides a family's own files, these read its config.
_SHARED_SOURCES = ("modeling_rope_utils.py", "masking_utils.py", "cache_utils.py")

_PREPROCESSOR, _PROCESSOR = PROCESSOR_FILES
_NAMES_OF_CLASSES = ("_type", "_class", "auto_map")


def compare_configs(reference: Path, candidate: Path) -> list[Finding]:
    try:
        theirs = _stock_config(reference)
    except CannotRun:
        written = (_written(reference), _written(candidate))
        return _findings([d for d in differences(*written) if not _NO_EFFECT.search(d.key)], [])
    try:
        ours = _stock_config(candidate)
    except CannotRun as obstacle:
        return [_only_reference_loads(CONFIG_NAME, obstacle)]
    words = _words_in_source(theirs) | _words_in_source(ours)
    changed = [
        each
        for each in differences(_values(theirs), _values(ours))
        # CLIP and BART's classifier pool at the end token.
        if not _NO_EFFECT.search(each.key)
        or f"config.{each.key}" in words
        or _is_invalid_dropout(each)
    ]
    return _findings(
        [each for each in changed if _takes_effect(each, words)],
        [each for each in changed if not _takes_effect(each, words)],
    )


def check_config(folder: Path) -> list[Finding]:
    try:
        _stock_config(folder)
    except CannotRun as obstacle:
        if not lacks_library(obstacle):
            message = f"{CONFIG_NAME} fails, as {obstacle}."
            return [finding("fail", FindingCode.INVALID_CONFIG, message)]
    return []


def _only_reference_loads(name: str, obstacle: CannotRun) -> Finding:
    message = f"The reference's {name} loads, but the candidate's fails, as {obstacle}."
    return finding("fail", FindingCode.INVALID_CONFIG, message)


def _stock_config(folder: Path) -> Any:
    with attempt("transformers refuses it"):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _written(folder: Path) -> dict[str, Any]:
    """Returns the config of a model that transformers does not know, with any known defaults."""
    written = _as_checkpoint(folder)
    config, facts = written.config or {}, facts_of(written)
    return {**facts.defaults, **config} if facts and not facts.main_input else config


def _values(config: Any) -> dict[str, Any]:
    values: dict[str, Any] = config.to_dict()
    width, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if type(width) is int and type(heads) is int and heads and not values.get("head_dim"):
        values["head_dim"] = width // heads  # Most classes that do not declare it default to this.
    if values.get("n_inner", 0) is None and type(values.get("n_embd")) is int:
        values["n_inner"] = 4 * values["n_embd"]  # This is the default of GPT-2.
    return values | {key: _values(part) for key, part in _subconfigs(config) if key in values}


def _subconfigs(config: Any) -> list[tuple[str, Any]]:
    return [(k, v) for k, v in vars(config).items() if isinstance(v, transformers.PreTrainedConfig)]


def _words_in_source(config: Any) -> set[str]:
    folder, library = Path(inspect.getfile(type(config))).parent, Path(transformers.__file__).parent
    files = [*folder.glob("modeling_*.py"), *folder.glob("configuration_*.py")]
    text = " ".join(file.read_text() for file in [*files, *map(library.joinpath, _SHARED_SOURCES)])
    words = {*re.findall(r"\w+", text), *re.findall(r"config\.eos_token_id", text)}
    return words.union(_READ_ELSEWHERE, *(_words_in_source(p) for _, p in _subconfigs(config)))


def _is_invalid_dropout(change: Difference) -> bool:
    """Returns whether a dropout is no probability, which torch refuses even in inference."""
    is_number = type(change.ours) in (int, float)
    return "drop" in change.key and is_number and not 0 <= change.ours <= 1


def _takes_effect(change: Difference, words: set[str]) -> bool:
    is_unset = change.theirs is None or change.ours is None
    if change.key in ("architectures", "pad_token_id") and is_unset:
        return False
    # `type` is the older name of `rope_type`, which the class has filled from it.
    if change.key == "type":
        return False
    return change.key in words or "id2label." in change.path


def _findings(effective: list[Difference], idle: list[Difference]) -> list[Finding]:
    findings = []
    if effective:
        message = f"The config differs from the reference's ({describe(effective)}); is this meant?"
        findings.append(finding("warn", FindingCode.CONFIG_DIFFERS, message))
    if idle:
        message = f"The config differs in settings that the model does not use ({describe(idle)})."
        findings.append(finding("info", FindingCode.CONFIG_DIFFERS, message))
    return findings


def compare_generation_configs(reference: Path, candidate: Path) -> list[Finding]:
    try:
        theirs = _generation_values(reference)
    except CannotRun:
        return []
    try:
        ours = _generation_values(candidate)
    except CannotRun as obstacle:
        return [_only_reference_loads(GENERATION_NAME, obstacle)]
    effective = (each for each in differences(theirs, ours) if not _NO_EFFECT.search(each.key))
    changed = [each for each in effective if each.key != "pad_token_id"]
    if not changed:
        return _compare_default_stops(reference, candidate)
    message = (
        f"The model generates with other settings than the reference ({describe(changed)}); copy "
        f"{GENERATION_NAME} over."
    )
    differs = finding("warn", FindingCode.GENERATION_CONFIG_DIFFERS, message)
    return [differs, *_compare_default_stops(reference, candidate)]


def _compare_default_stops(reference: Path, candidate: Path) -> list[Finding]:
    """Compares the stop tokens that a class supplies. Those in files have a check of their own."""
    is_written = all(_names_stop_tokens(folder) for folder in (reference, candidate))
    if is_written or not generates_tokens(_as_checkpoint(candidate)):
        return []
    try:
        theirs, ours = _stops(reference), _stops(candidate)
    except CannotRun:
        return []
    if theirs == ours:
        return []
    return [stop_tokens_differ(theirs, ours, GENERATION_NAME, bool(theirs) and not theirs & ours)]


def _names_stop_tokens(folder: Path) -> bool:
    written = _as_checkpoint(folder).setting("eos_token_id")
    return (folder / GENERATION_NAME).exists() or bool(as_ids(written))


def _json(path: Path) -> Any:
    return json.loads(path.read_text())


def _as_checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint("", "", _json(folder / CONFIG_NAME), {}, {})


def _stops(folder: Path) -> set[int]:
    if (folder / GENERATION_NAME).exists():
        return as_ids(_generation_values(folder).get("eos_token_id"))
    with attempt("transformers refuses it"):
        config = transformers.GenerationConfig.from_model_config(_stock_config(folder))
    return as_ids(config.eos_token_id)


def _generation_values(folder: Path) -> dict[str, Any]:
    stock = transformers.GenerationConfig
    with attempt("transformers refuses it"):
        if (folder / GENERATION_NAME).exists():
            config = stock.from_pretrained(folder)
        else:
            config = stock.from_model_config(_json(folder / CONFIG_NAME))
    chosen = {key: value for key, value in config.to_dict().items() if value is not None}
    if _written(folder).get("is_encoder_decoder") and config.decoder_start_token_id is None:
        chosen["the token that starts the decoder"] = config.bos_token_id
    return {**stock._get_default_generation_params(), **chosen}


def compare_processors(reference: Path, candidate: Path) -> list[Finding]:
    findings, has_loaded = [], False
    for load in (load_image_processor, load_feature_extractor):
        try:
            theirs = load(reference).to_dict()
        except CannotRun:
            continue
        has_loaded = True
        try:
            findings += _processor_changes(theirs, load(candidate).to_dict())
        except CannotRun as obstacle:
            broken = _only_reference_loads(_PREPROCESSOR, obstacle)
            findings.append(broken if (candidate / _PREPROCESSOR).exists() else _no_processor())
    if has_loaded or not (reference / _PREPROCESSOR).exists():
        return findings
    # The class needs its own code, or a library that is not installed.
    if not (candidate / _PREPROCESSOR).exists():
        return [] if (candidate / _PROCESSOR).exists() else [_no_processor()]
    return _processor_changes(_json(reference / _PREPROCESSOR), _json(candidate / _PREPROCESSOR))


def _no_processor() -> Finding:
    message = (
        f"{_PREPROCESSOR} is missing, so no processor loads, and the model can be given no "
        "image or sound; copy it over, or save the processor with the model."
    )
    return finding("fail", FindingCode.MISSING_SIDE_FILE, message)


def _processor_changes(theirs: dict[str, Any], ours: dict[str, Any]) -> list[Finding]:
    changed = [d for d in differences(theirs, ours) if not d.key.endswith(_NAMES_OF_CLASSES)]
    if not changed:
        return []
    message = f"The processor differs from the reference's ({describe(changed)}); is this meant?"
    return [finding("warn", FindingCode.PROCESSOR_DIFFERS, message)]
