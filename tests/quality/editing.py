"""Edits a saved checkpoint in place, and reads reports."""

import json
import shutil

from safetensors.torch import load_file, save_file

import weighbridge

WEIGHTS = {"level": "weights"}
QUICK = {"tokens": 64, "prompts": []}


def copy_of(folder, name="copy"):
    return shutil.copytree(folder, folder.with_name(name))


def edit_json(file, change=None, **values):
    document = json.loads(file.read_text()) | values
    if change:
        change(document)
    file.write_text(json.dumps(document))


def edit_tensors(folder, change):
    """`change` takes the tensors by name, and edits them or returns others."""
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    changed = change(tensors)
    tensors = changed if isinstance(changed, dict) else tensors
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, file, {"format": "pt"})


def report_of(source, target, validation=WEIGHTS):
    """Returns the report of a conversion, whether it is published or rejected."""
    try:
        return weighbridge.convert(
            source, target, source.with_name("out"), validation=validation
        ).report
    except weighbridge.RejectedError as error:
        return error.report


def complaints(report):
    """Random weights always draw `near_chance`, which is left out."""
    found = (each for each in report.findings if each.severity != "info")
    return {(each.severity, each.code) for each in found if each.code != "near_chance"}


def statuses(report):
    return {check.name: check.status for check in report.checks}
