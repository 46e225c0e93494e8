"""Writes `weighbridge/families/class_facts.zip` from the installed transformers and diffusers.

Name some families to learn only those again.
"""

import dataclasses
import json
import resource
import sys
import warnings
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers

import weighbridge.families
from scripts.class_facts.learning import learn, studied_classes

TABLE = Path(weighbridge.families.__file__).with_name("class_facts.zip")
_MAX_BYTES = 3 << 30


def serialized(known):
    fields = vars(known) | {"facts": [dataclasses.astuple(fact) for fact in known.facts]}
    fields["names"] = sorted(known.names)
    return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def learn_family(family):
    """Returns the family, its facts or None, and a line for the log."""
    # Some constructors never stop allocating under a setting that nobody would use.
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # transformers formats each config for its log, silent or not, which takes a fifth of the time.
    transformers.PreTrainedConfig.__repr__ = object.__repr__
    try:
        known = learn(getattr(*studied_classes()[family]))
    except Exception as error:  # Some classes need another library, or a config made by hand.
        return family, None, f"left out, {type(error).__name__}: {str(error)[:100]!r}"
    return family, serialized(known), f"{len(known.facts)} facts"


def main(families):
    table = {}
    if families:
        with zipfile.ZipFile(TABLE) as old:
            table = {name: old.read(name) for name in old.namelist() if name not in families}
    with ProcessPoolExecutor() as pool:
        for family, content, line in pool.map(learn_family, families or sorted(studied_classes())):
            print(f"{family}: {line}", flush=True)
            table |= {family: content} if content else {}
    with zipfile.ZipFile(TABLE, "w") as new:
        for family, content in sorted(table.items()):
            new.writestr(zipfile.ZipInfo(family), content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main(sys.argv[1:])
