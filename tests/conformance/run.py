"""Has vLLM, SGLang, transformers and diffusers load our outputs, and holds the table to that.

Run from the checkout: make conformance, or python -m tests.conformance.run [MODEL ...]
"""

import argparse
import json
import shutil
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

import weighbridge.runtimes
from tests.conformance import environments, targets
from tests.conformance.cases import LIMITS, hear, hear_for_runtime, hear_packed_gguf
from tests.conformance.models import AMX, MODELS, THOROUGH, write_model
from tests.formats.containers.gguf.files import fixture
from weighbridge.runtimes.table import table

RECORD = Path(weighbridge.runtimes.__file__).with_name("tested.json")
JUDGED = ("vllm", "sglang", "transformers", "diffusers")
REAL = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai/whisper-tiny",
    "google/flan-t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
)
GGUFS = ("llama.gguf", "llama_mixed_quant.gguf", "qwen2.gguf", "qwen3_moe.gguf", "gemma3.gguf")
_REAL_FILES = ["*.json", "*.txt", "*.model", "model.safetensors"]


def hear_model(name, scratch, words=()):
    transformers.logging.disable_progress_bar()
    folder = Path(scratch, name.rpartition("/")[2])
    if words and name not in MODELS:
        return []
    if name in GGUFS:
        return [
            hear_packed_gguf(fixture(f"{folder.stem}/model.gguf"), folder.with_suffix(".decoded"))
        ]
    if name in REAL:
        return _hear_real(name, folder)
    write_model(folder, name)
    wanted = (t for t in _targets_of(name) if not words or any(w in str(t) for w in words))
    judges = ["vllm"] if "+draft" in name else JUDGED  # No other judge loads a draft layer.
    hearings = [each for target in wanted for each in hear(folder, target, judges)]
    unloaded = [each for each in hearings if each.said != "loads" and each.runtime != "diffusers"]
    for each in () if "+resaved" in name else unloaded:  # Such a source loads for no comparison.
        if each.runtime == "vllm" or name in THOROUGH:
            hearings += hear_for_runtime(folder, each.target, each.runtime)
    if name in ("qwen3", "qwen3_moe") and not words:
        hearings += _hear_manual(folder)
    return hearings


def _hear_real(name, folder):
    shutil.copytree(snapshot_download(name, allow_patterns=_REAL_FILES), folder)
    limits = LIMITS | {"int4": 0.5}  # One outlier sets the step of a whole group.
    kinds = ({"format": kind} for kind in ("fp8", "nvfp4", "int4"))
    hearings = [each for target in kinds for each in hear(folder, target, JUDGED, limits)]
    for each in hearings:
        if each.runtime == "transformers" and each.outcome.status != "loads":
            each.faults.append("its snippet must run")
    return [*hearings, *(_hear_manual(folder, limits) if name == REAL[0] else ())]


def _targets_of(name):
    if "+without-" in name or name == "llava+resaved":  # What these lack bears on no format.
        return targets.USUAL[:2]
    if "+resaved" in name or "+stacked" in name:  # Quantized, these are written as their kin are.
        return targets.USUAL[:1]
    usual = targets.USUAL[:5] if "+narrow" in name else targets.USUAL  # These differ in blocks.
    return [
        *(targets.ALL if name in THOROUGH else usual),
        *(targets.AMX if name in AMX else ()),
    ]


def _hear_manual(folder, limits=LIMITS):
    for target, runtime in targets.of_the_manual():
        hearings = hear(folder, target, JUDGED, limits, runtime=runtime)
        servers = [
            each
            for each in hearings
            if each.runtime in ([runtime] if runtime else ["vllm", "sglang"])
        ]
        if servers and all(each.outcome.status != "loads" for each in servers):
            servers[0].faults.append("it is an example in the manual, and is not served")
        yield from hearings


def record_of(hearings, described, earlier=None):
    """Returns each runtime's classes, and the forms that it tried of each group of models."""
    forms = defaultdict(lambda: defaultdict(set))
    for runtime in JUDGED if earlier else ():
        for group in earlier[runtime]["built"]:
            for model in group["models"].split():
                forms[runtime][model] |= {earlier["forms"][int(n)] for n in group["forms"].split()}
    for each in hearings:
        if each.model_key and each.said != "unknown" and not each.faults:
            forms[each.runtime][each.model_key].add(each.traits_key)
    keys = sorted({key for models in forms.values() for tried in models.values() for key in tried})
    record = {"forms": keys}
    for runtime in JUDGED:
        groups = defaultdict(list)
        for model, tried in sorted(forms[runtime].items()):
            groups[" ".join(str(n) for n, key in enumerate(keys) if key in tried)].append(model)
        built = [
            {"forms": numbers, "models": " ".join(models)} for numbers, models in groups.items()
        ]
        record[runtime] = {"classes": " ".join(described[runtime][1]), "built": built}
    return record


def described_runtimes():
    stock = environments.ask("stock", "describe")
    return {name: stock.get(name) or environments.ask(name, "describe") for name in JUDGED}


def print_counts(hearings):
    def outputs(some):
        return {(each.model, json.dumps(each.target, sort_keys=True)) for each in some}

    def families(some):
        return {
            each.model.partition("+")[0] for each in some if each.model.partition("+")[0] in MODELS
        }

    print(f"{len(outputs(hearings))} outputs of {len(families(hearings))} families")
    for runtime in JUDGED:
        own = [each for each in hearings if each.runtime == runtime]
        said = {(each.model, json.dumps(each.target, sort_keys=True)): each.said for each in own}
        loaded = families(each for each in own if each.said == "loads")
        print(f"{runtime}: {dict(Counter(said.values()))}; {len(loaded)} families load")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="Default: all of them.")
    parser.add_argument("--processes", type=int, default=2, help="Each takes about 4 GB.")
    parser.add_argument(
        "--targets",
        nargs="+",
        default=(),
        metavar="WORD",
        help="Add those with such a word to the record.",
    )
    options = parser.parse_args()
    names = options.models or [*REAL, *GGUFS, *MODELS]
    hearings = []
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(options.processes) as pool:
        for name, heard in zip(
            names,
            pool.map(partial(hear_model, scratch=scratch, words=options.targets), names),
            strict=True,
        ):
            faults = "".join(f"\n{each}" for each in heard if each.faults)
            print(f"{name}: {len(heard)} answers{textwrap.indent(faults, '  ')}", flush=True)
            hearings += heard
        described = pool.submit(described_runtimes).result()
    print_counts(hearings)
    if other := [
        name for name in JUDGED if described[name][0] != table().runtimes[name]["version"]
    ]:
        sys.exit(f"The table has other versions of {', '.join(other)} than those that were run.")
    if options.targets or not options.models:
        earlier = json.loads(RECORD.read_text()) if options.targets else None
        RECORD.write_text(json.dumps(record_of(hearings, described, earlier), indent=1) + "\n")
    if wrong := sum(bool(each.faults) for each in hearings):
        sys.exit(f"The table and the runtimes disagree on {wrong} of {len(hearings)} answers.")


if __name__ == "__main__":
    main()
