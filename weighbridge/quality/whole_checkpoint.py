"""Makes the checks that need only headers and small files, such as that of the config."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from weighbridge.checkpoint import CONFIG_NAME, Checkpoint
from weighbridge.checkpoint.side_files import has_tokenizer
from weighbridge.contract.errors import CheckpointError
from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, finding, finding_of_error
from weighbridge.families.catalog import family_name, is_diffusers
from weighbridge.quality.chat_templates import check_chat_template
from weighbridge.quality.checks import Examination, not_run
from weighbridge.quality.config_values import check_class_settings, check_stop_tokens
from weighbridge.quality.names_and_shapes import (
    absurd_counts,
    check_names_and_shapes,
    facts_of_architecture,
    is_of_studied_class,
    names_only_family,
)
from weighbridge.quality.side_files import check_side_files
from weighbridge.quality.stock import Part, check_config_loads, compare_as_loaded
from weighbridge.quality.structure import check_structure
from weighbridge.quality.tokenizers import check_settings_without_vocabulary, check_tokenizer
from weighbridge.quality.vocabulary import BrokenFileError, Vocabulary, shared_rows


class WholeCheckpoint:
    """The `reference` is None unless it is another checkpoint than the job's source."""

    def __init__(
        self,
        candidate: Checkpoint,
        reference: Checkpoint | None,
        is_ours: bool,
        is_source_whole: bool,
    ) -> None:
        self._candidate, self._reference, self._is_ours = candidate, reference, is_ours
        self._are_whole = is_source_whole and (not reference or reference.rules.holds_whole_model)
        self._ours = Vocabulary(candidate)
        self._theirs = Vocabulary(reference) if reference else None
        self._compared: dict[Part, list[Finding]] = {}
        self._basis = " They take effect as the reference's do." if reference else ""
        if not reference and is_ours:
            self._basis = " They are the source's own."

    def examine(self, of_pairing: Sequence[Finding]) -> list[Examination]:
        """Makes the four checks. The findings of pairing the tensors count as structure."""
        candidate, reference = self._candidate, self._reference
        if reference and not absurd_counts(candidate) and not absurd_counts(reference):
            self._compared = compare_as_loaded(_with_same_padding(reference, candidate), candidate)
        return [self._structure(of_pairing), self._config(), self._tokenizer(), self._side_files()]

    def _structure(self, of_pairing: Sequence[Finding]) -> Examination:
        candidate = self._candidate
        findings = [*of_pairing, *check_structure(candidate, self._is_ours)]
        covered = ["The files hold what their headers declare"]
        if self._reference or self._is_ours:
            whose = "reference" if self._reference else "source"
            covered.append(f"the tensors match the {whose}'s")
        if candidate.config is not None:
            named = {each.tensor for each in findings if each.severity == "fail"} - {None}
            of_class = check_names_and_shapes(candidate)
            findings = [*(each for each in of_class if each.tensor not in named), *findings]
        if (facts := facts_of_architecture(candidate)) and not names_only_family(candidate):
            covered.append(f"names and shapes fit what is known of {facts.name}")
        else:
            reason = _why_no_class(candidate)
            covered.append(f"names and shapes were not held to a class, as {reason}")
        return Examination(name="structure", account="; ".join(covered) + ".", findings=findings)

    def _config(self) -> Examination:
        candidate, reference = self._candidate, self._reference
        if candidate.config is None:
            if reference is None or reference.config is None:
                return not_run("config", f"There is no {CONFIG_NAME}.")
            message = (
                f"The reference has a {CONFIG_NAME}, and {candidate.uri} has none; copy it over."
            )
            lost = finding("warn" if self._is_ours else "fail", FindingCode.MISSING_CONFIG, message)
            return Examination(name="config", account="", findings=[lost])
        findings = [*self._differences("config"), *self._differences("generation")]
        with self._noting_broken_files(findings):
            stops = check_stop_tokens(candidate, self._ours, self._theirs)
            findings += stops + check_class_settings(candidate)
        if not reference and not self._is_ours and _is_for_transformers(candidate):
            findings += check_config_loads(candidate)
        basis = self._basis or " There is no reference to compare them with."
        if reference and reference.config is None:
            basis = f" The reference has no {CONFIG_NAME} to compare them with."
        account = f"The settings name no stop tokens that disagree.{basis}"
        return Examination(name="config", account=account, findings=findings)

    def _tokenizer(self) -> Examination:
        reference = self._reference
        theirs = self._theirs if reference and has_tokenizer(reference.side_files) else None
        findings: list[Finding] = []
        if not has_tokenizer(self._candidate.side_files):
            if theirs:
                lost = "The reference has a tokenizer, and the candidate has none"
                message = f"{lost}; copy its files over."
                findings.append(finding("warn", FindingCode.TOKENIZER_MISSING, message))
            elif not reference:
                with self._noting_broken_files(findings):
                    findings += check_settings_without_vocabulary(self._ours)
            if not findings:
                return not_run("tokenizer", "There is no tokenizer.")
            return Examination(name="tokenizer", account="", findings=findings)
        with self._noting_broken_files(findings):
            of_tokenizer = check_tokenizer(self._candidate, self._ours, theirs)
            findings += of_tokenizer + check_chat_template(self._ours, theirs)
        with self._noting_broken_files(findings):
            _ = theirs and theirs.settings  # If they are broken, the report should name the file.
        findings += self._differences("tokenizer")
        if any(each.code == FindingCode.TOKENIZER_NOT_COMPARED for each in findings):
            basis = "transformers could not compare it with the reference's"
        elif theirs:
            basis = "it encodes and decodes as the reference's does"
        else:
            basis = "it is the source's own" if self._is_ours else "there is no other to compare"
        account = f"The tokenizer's files can be read, and {basis}."
        return Examination(name="tokenizer", account=account, findings=findings)

    def _side_files(self) -> Examination:
        findings: list[Finding] = []
        with self._noting_broken_files(findings):
            findings += check_side_files(self._candidate, self._reference)
        findings += self._differences("processor")
        account = f"The files that the model's settings name are there.{self._basis}"
        return Examination(name="side_files", account=account, findings=findings)

    def _differences(self, part: Part) -> list[Finding]:
        """Returns a part's differences. Those that a format has no place for are only noted."""
        findings = []
        for each in self._compared.get(part, ()):
            is_setting = each.code == FindingCode.TOKENIZER_SETTINGS_DIFFER
            if not self._are_whole and (is_setting or part in ("generation", "processor")):
                each = each.model_copy(update={"severity": "info"})
            findings.append(each)
        return findings

    @contextmanager
    def _noting_broken_files(self, findings: list[Finding]) -> Iterator[None]:
        """Turns an error into a finding, which only warns if the file is the reference's."""
        try:
            yield
        except CheckpointError as error:
            uri = error.uri if isinstance(error, BrokenFileError) else ""
            is_theirs = self._reference and uri.startswith(f"{self._reference.uri}/")
            findings.append(finding_of_error(error, "warn" if is_theirs else "fail"))


def _is_for_transformers(checkpoint: Checkpoint) -> bool:
    is_readable = not is_diffusers(checkpoint) and not absurd_counts(checkpoint)
    return is_readable and is_of_studied_class(checkpoint)


def _why_no_class(checkpoint: Checkpoint) -> str:
    if checkpoint.config is None:
        return f"there is no {CONFIG_NAME}"
    if names_only_family(checkpoint):
        return f"{CONFIG_NAME} names neither a class nor a size"
    return f"the family {family_name(checkpoint)!r} is not known"


def _with_same_padding(reference: Checkpoint, candidate: Checkpoint) -> Checkpoint:
    """Returns the reference with the candidate's `vocab_size`, if they differ only in padding."""
    if shared_rows(reference, candidate) is None:
        return reference

    def resized(part: dict[str, object]) -> dict[str, object]:
        inner = {key: resized(value) for key, value in part.items() if isinstance(value, dict)}
        is_same = part.get("vocab_size") == reference.setting("vocab_size")
        return part | inner | ({"vocab_size": candidate.setting("vocab_size")} if is_same else {})

    return replace(reference, config=resized(reference.config or {}))
