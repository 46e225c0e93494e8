"""Writes `weighbridge/families/class_facts.zip` from the installed transformers and diffusers.

Name some families to learn only those again.
"""

import dataclasses
import json
import sys
import warnings
import zipfile
from pathlib import Path

import transformers

import weighbridge.families
from scripts.class_facts.learning import learn, studied_classes

TABLE = Path(weighbridge.families.__file__).with_name("class_facts.zip")


def serialized(known):
    fields = vars(known) | {"facts": [dataclasses.astuple(fact) for fact in known.facts]}
    fields["names"] = sorted(known.names)
    return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    classes, table = studied_classes(), {}
    if families:
        with zipfile.ZipFile(TABLE) as old:
            table = {name: old.read(name) for name in old.namelist() if name not in families}
    for family in families or sorted(classes):
        try:
            known = learn(getattr(*classes[family]))
            table[family] = serialized(known)
            print(f"{family}: {len(known.facts)} facts", flush=True)
        except Exception as error:  # Some classes need another library, or a config made by hand.
            print(f"{family}: left out, {type(error).__name__}: {str(error)[:100]!r}", flush=True)
    with zipfile.ZipFile(TABLE, "w") as new:
        for family, content in sorted(table.items()):
            new.writestr(zipfile.ZipInfo(family), content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main(sys.argv[1:])
