"""Writes a result's `README.md`, which the Hugging Face Hub shows as the model's page."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple
from urllib.parse import quote

from weighbridge.checkpoint.side_files import NOTICE
from weighbridge.contract.file_names import ADAPTER_CARD_NAME, CARD_NAME, MANIFEST_NAME, REPORT_NAME
from weighbridge.contract.markdown import code_block, code_cell, code_span, markdown_table
from weighbridge.contract.parsing import load_yaml
from weighbridge.contract.report import Report, with_error
from weighbridge.contract.request import JobRequest
from weighbridge.contract.targets import RoundingTarget
from weighbridge.formats.registry import FORMAT_TAG
from weighbridge.storage.files import File
from weighbridge.storage.snapshot import Snapshot

_MAX_METADATA_BYTES = 1 << 20
_MAX_FINDINGS = 10
_METADATA = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
# The source's results of evaluations, and its tags for a format, do not hold for the new weights.
_CARRIED = re.compile(r"license(_\w+)?|extra_gated_\w+|language|datasets|pipeline_tag|library_name")
_HUB_URI = re.compile(
    r"hf://(?:models/)?(?P<owner>[\w.-]+)/(?P<name>[\w.-]+)@(?P<commit>[0-9a-f]{40})(/.*)?"
)
_HUB_CACHE = re.compile(
    r".*/models--(?P<owner>[\w.-]+?)--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})(/.*)?"
)
_KEPT_CARD = re.compile(r"README\.source(-\d+)?\.md")


class _Origin(NamedTuple):
    name: str
    repository: str | None = None
    commit: str | None = None

    def __str__(self) -> str:
        if not self.repository:
            return code_span(self.name)
        link = f"https://huggingface.co/{self.repository}/tree/{self.commit}"
        return f"[{code_span(self.repository)}]({link}) at revision {code_span(self.commit)}"


def with_card_renamed(side_files: Mapping[str, File]) -> dict[str, File]:
    """Gives the source's own card a free name, as ours takes its place."""
    names = (f"README.source{f'-{number}' if number > 1 else ''}.md" for number in count(1))
    free = (name for name in names if name not in side_files)
    return {next(free) if _is_card(name) else name: file for name, file in side_files.items()}


def model_card(
    request: JobRequest,
    inputs: Mapping[str, Snapshot],
    side_files: Mapping[str, File],
    report: Report,
    snippets: Mapping[str, str],
) -> bytes:
    """The card names no path, job or time, so it can be shared, and a job repeats it exactly."""
    import yaml

    source, target = _origin(inputs["source"]), request.target
    assert target is not None
    of_source = _metadata(request, inputs["source"], source)
    of_adapter = _card_metadata(side_files.get(ADAPTER_CARD_NAME))
    metadata = of_source
    if terms := {key: value for key, value in of_adapter.items() if _is_licence(key)}:
        # The Hub shows one licence, and the adapter's makers chose theirs knowing the base's.
        metadata = {key: value for key, value in of_source.items() if not _is_licence(key)} | terms
    merged = f", merged with the adapter {_origin(inputs['adapter'])}" if request.adapter else ""
    options = target.model_dump(mode="json", exclude_defaults=True, exclude={"format"})
    chosen = " ".join(code_span(f"{name}={value}") for name, value in options.items())
    blocks = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {code_span(source.name)} in {target.format}",
        f"This is {source}{merged}, converted by Weighbridge to {code_span(target.format)}"
        f"{f' with {chosen}' if chosen else ''}.",
        *_quality(report, inputs),
        *_loading(report, snippets),
        *_licence(of_source, terms, side_files),
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def _is_card(name: str) -> bool:
    return name.lower() == CARD_NAME.lower()


def _is_licence(key: object) -> bool:
    return str(key).startswith("license")


def _origin(snapshot: Snapshot) -> _Origin:
    if found := _HUB_URI.fullmatch(snapshot.uri) or _HUB_CACHE.fullmatch(snapshot.uri):
        return _Origin(found["name"], f"{found['owner']}/{found['name']}", found["commit"])
    return _Origin(snapshot.uri.rstrip("/").rpartition("/")[2])


def _source_metadata(snapshot: Snapshot, origin: _Origin) -> dict[str, Any]:
    file = next((file for name, file in snapshot.files.items() if _is_card(name)), None)
    # Outside a repository, the card beside a file that was named alone may be another model's.
    return {} if snapshot.named and not origin.repository else _card_metadata(file)


def _card_metadata(file: File | None) -> dict[str, Any]:
    """Returns nothing for a card without valid metadata. Its copy keeps whatever it says."""
    if file is None:
        return {}
    start = file.read(0, min(file.size, _MAX_METADATA_BYTES))
    encoding = "utf-16" if start.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    if found := _METADATA.match(re.sub(r"\r\n?", "\n", start.decode(encoding, "replace"))):
        with suppress(ValueError):
            if isinstance(metadata := load_yaml(found[1].encode()), dict):
                return metadata
    return {}


def _metadata(request: JobRequest, snapshot: Snapshot, source: _Origin) -> dict[str, Any]:
    theirs = _source_metadata(snapshot, source)
    metadata = {key: value for key, value in theirs.items() if _CARRIED.fullmatch(str(key))}
    if (library := str(metadata.get("library_name"))) == "peft" or FORMAT_TAG.fullmatch(library):
        del metadata["library_name"]
    # A quantized copy has no other base than the one that its own card names.
    is_copy = theirs.get("base_model_relation") == "quantized"
    if base := source.repository or (is_copy and theirs.get("base_model")):
        metadata["base_model"] = base
        if request.adapter or isinstance(request.target, RoundingTarget):
            metadata["base_model_relation"] = "finetune" if request.adapter else "quantized"
    tags = theirs["tags"] if isinstance(theirs.get("tags"), list) else []
    kept = [tag for tag in tags if isinstance(tag, str) and not FORMAT_TAG.fullmatch(tag)]
    ours = ["weighbridge", *([request.target.format] if request.target else [])]
    return metadata | {"tags": list(dict.fromkeys([*kept, *ours]))}


def _figures(report: Report) -> Iterator[tuple[str, str]]:
    sizes = (f"{(size or 0) / 1e6:,.1f} MB" for size in (report.output_bytes, report.source_bytes))
    yield "Size of the weights", "{}, from {}".format(*sizes)
    if run := report.generation:
        yield "Mean KL divergence", with_error(run.kl_mean, run.kl_standard_error, ".4f")
        yield "Same next token", with_error(run.top1_agreement, run.top1_standard_error, ".1%")
        yield "Perplexity", with_error(run.candidate_perplexity, None, ".2f")
        yield "The reference's perplexity", with_error(run.reference_perplexity, None, ".2f")
        yield "Tokens scored", f"{run.tokens:,}"
    if base := report.without_adapter:
        yield "The base model's KL", with_error(base.kl_mean, base.kl_standard_error, ".4f")
    if report.outputs:
        yield "Mean cosine of the outputs", with_error(report.outputs.cosine_mean, None, ".4f")


def _quality(report: Report, inputs: Mapping[str, Snapshot]) -> Iterator[str]:
    yield f"## Verdict: {report.verdict or 'not checked'}"
    if report.verdict:
        reference = _origin(inputs["reference"]) if "reference" in inputs else "the original"
        yield f"The stored files were read back and compared with {reference}."
    yield markdown_table(("Figure", "Value"), [row for row in _figures(report) if row[1]])
    if open_checks := [check for check in report.checks if check.status != "pass"]:
        rows = [(code_cell(each.name), each.status.replace("_", " ")) for each in open_checks]
        yield markdown_table(("Check that did not pass", "Status"), rows)
    # Messages may hold paths, so the card gives only the codes.
    grave = dict.fromkeys(each.code for each in report.findings if each.severity != "info")
    found = f"It found {', '.join(map(code_span, list(grave)[:_MAX_FINDINGS]))}. " if grave else ""
    yield (
        f"{found}[The report]({REPORT_NAME}) has every check and tensor, and "
        f"[the manifest]({MANIFEST_NAME}) has each file's SHA-256."
    )


def _loading(report: Report, snippets: Mapping[str, str]) -> Iterator[str]:
    yield "## Loading it"
    rows = [(each.name, code_cell(each.version), each.status) for each in report.runtimes]
    yield markdown_table(("Runtime", "Version", "Status"), rows)
    if any(each.status == "misreads" for each in report.runtimes):
        yield "A runtime that *misreads* it gives a wrong model, with no error."
    for each in report.runtimes:
        if each.status == "loads" and each.name in snippets:
            language = "python" if "\nimport " in snippets[each.name] else "sh"
            yield from (f"In {each.name}:", code_block(snippets[each.name], language))


def _licence(
    metadata: Mapping[str, Any], of_adapter: Mapping[str, Any], side_files: Mapping[str, File]
) -> Iterator[str]:
    def links(kind: re.Pattern[str]) -> str:
        names = filter(kind.fullmatch, sorted(side_files))
        return ", ".join(f"[{code_span(name)}]({quote(name)})" for name in names)

    yield "## Licence and origin"
    if licence := metadata.get("license_name") or metadata.get("license"):
        yield f"The source's licence is {code_span(str(licence))}."
    else:
        yield "The source's card names no licence. Find it out before you share this model."
    if licence := of_adapter.get("license_name") or of_adapter.get("license"):
        yield f"The adapter's licence is {code_span(str(licence))}. Both apply."
    if notices := links(NOTICE):
        yield f"Its terms and notices are carried over unchanged: {notices}."
    if cards := links(_KEPT_CARD):
        yield f"Its own card is kept as {cards}."
    if ADAPTER_CARD_NAME in side_files:
        yield f"[The adapter's card]({ADAPTER_CARD_NAME}) is kept too."
