"""What a plan and a report say of calibrated rounding."""

from collections.abc import Iterator, Mapping, Sequence

from weighbridge.contract.finding_codes import FindingCode
from weighbridge.contract.findings import Finding, Severity, finding
from weighbridge.contract.report import CalibrationRecord
from weighbridge.contract.request import JobRequest
from weighbridge.families.experts import expert_stack_of
from weighbridge.families.roles import module_of
from weighbridge.rounding.schedule import FEW_TOKENS, Task, expected_seconds
from weighbridge.runner.texts import Text, evaluation_text

_EXCERPT = 200
_EXCERPTS = 32
# No tokenizer gets many more characters than this into a token, on ordinary text.
_CHARACTERS_PER_TOKEN = 5


def planning_notes(
    request: JobRequest, tasks: Sequence[Task], texts: Mapping[str, Sequence[Text]]
) -> Iterator[Finding]:
    """`texts` has those that the request names, by field."""
    if not tasks:
        return
    minutes = max(1, round(expected_seconds(tasks) / 60))
    span = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.0f} h"
    message = f"The stage `round` may take {span} on one core; more cores or a GPU shorten that."
    yield finding("info", FindingCode.ROUNDING_PLANNED, message)
    if request.rounding == "weighted" and request.target and request.target.has_one_scale:
        message = (
            "With one scale for a tensor, `weighted` has nothing to choose; `compensated` has."
        )
        yield finding("info", FindingCode.ROUNDING_PLANNED, message)
    if request.calibration and (own := texts.get("calibration.text_uri")):
        scored = _start_of(
            texts.get("validation.text_uri") or [evaluation_text()], request.validation.tokens
        )
        if request.validation.level in ("auto", "generation") and _overlap(
            scored, _start_of(own, request.calibration.tokens)
        ):
            message = (
                "The verdict scores text that `calibration.text_uri` holds too, so its figures "
                "flatter the model. Give `validation.text_uri` other text."
            )
            yield finding("warn", FindingCode.CALIBRATED_ON_VERDICT_TEXT, message)


def scarcity_notes(record: CalibrationRecord) -> Iterator[Finding]:
    if record.rounding == "compensated" and record.tokens < FEW_TOKENS:
        message = (
            f"The calibration had only {record.tokens} tokens. Give a longer text, or none, so "
            "that the model writes its own."
        )
        yield finding("info", FindingCode.LITTLE_CALIBRATION, message)
    unreached = [layer.name for layer in record.layers if not layer.tokens]
    experts = [name for name in unreached if expert_stack_of(name)]
    others = [name for name in unreached if not expert_stack_of(name)]
    for names, why in (
        (experts, "More `calibration.tokens` may reach them."),
        (others, "The model does not run them as linear layers on a text."),
    ):
        if names:
            message = (
                f"No token reached {len(names)} layers, such as {module_of(names[0])}, so they "
                f"were rounded to the nearest codes. {why}"
            )
            severity: Severity = "warn" if len(names) == len(record.layers) else "info"
            yield finding(severity, FindingCode.LITTLE_CALIBRATION, message, names[0])


def _start_of(texts: Sequence[Text], tokens: int) -> str:
    parts = (
        part
        for text in texts
        for part in ([text] if isinstance(text, str) else (turn["content"] for turn in text))
    )
    return " ".join(" ".join(parts)[: tokens * _CHARACTERS_PER_TOKEN].split())


def _overlap(scored: str, calibrated: str) -> bool:
    """A few passages in common, such as a system prompt, do not count."""
    shorter, longer = sorted((scored, calibrated), key=len)
    step = max(_EXCERPT, len(shorter) // _EXCERPTS)
    shared = [shorter[start : start + _EXCERPT] in longer for start in range(0, len(shorter), step)]
    return shorter in longer or 4 * sum(shared) > len(shared)
