"""Defines what a probe is given, and what it gives back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from weighbridge.checkpoint.side_files import has_tokenizer
from weighbridge.contract.findings import Finding
from weighbridge.contract.report import Generation, Outputs
from weighbridge.contract.request import Validation
from weighbridge.runner.faults import CannotRun, attempt
from weighbridge.runner.memory import Footprint
from weighbridge.runner.models import Model
from weighbridge.runner.processors import load_tokenizer
from weighbridge.runner.side_by_side import side_by_side
from weighbridge.runner.texts import Text
from weighbridge_kernels.cpu import thread_count

T = TypeVar("T")
Arguments = dict[str, Any]
Advance = Callable[[float], None]


class CandidateFailsError(Exception):
    """The message is a clause on why the candidate does not run where its reference does."""


@dataclass(frozen=True)
class Measurement:
    account: str
    """This sentence says what the model was run on."""

    figures: Mapping[str, float] = field(default_factory=dict)
    """Each figure has the name of its gate. There are none without a reference."""

    generation: Generation | None = None
    outputs: Outputs | None = None
    findings: Sequence[Finding] = ()
    is_cosine_of_tower: bool = False
    """The cosine depends on a tower's weights alone, which are seldom quantized."""


@dataclass(frozen=True)
class Trial:
    reference: Model | None
    candidate: Model
    texts: Sequence[Text]
    validation: Validation
    footprint: Footprint
    advance: Advance
    """A probe calls this with each further share of the work that is done."""

    twin_of_candidate: Callable[[], Model] | None = None
    """This builds the candidate again around the same weights, to run on a second thread."""

    @property
    def models(self) -> list[Model]:
        return [self.reference, self.candidate] if self.reference else [self.candidate]

    @cached_property
    def tokenizer(self) -> Any:
        """Returns the tokenizer for both models, which is the candidate's if it has one."""
        try:
            return load_tokenizer(*(model.checkpoint for model in reversed(self.models)))
        except CannotRun as obstacle:
            if self.reference is None or not has_tokenizer(self.reference.checkpoint.side_files):
                raise
            load_tokenizer(self.reference.checkpoint)
            raise CandidateFailsError(str(obstacle)) from obstacle

    @contextmanager
    def running(self, model: Model) -> Iterator[None]:
        """Blames the candidate for what fails after the reference has run."""
        try:
            with attempt("it does not run"):
                yield
        except CannotRun as obstacle:
            if self.reference and model is self.candidate:
                raise CandidateFailsError(str(obstacle)) from obstacle
            raise

    @property
    def runs_side_by_side(self) -> bool:
        """Returns whether both models are in the CPU's memory, and there are threads for both."""
        is_roomy = self.footprint.resident and self.candidate.loader.device.type == "cpu"
        return bool(self.reference and is_roomy and thread_count() > 1)

    def side_by_side(self, work: Callable[[Model, Advance], T]) -> tuple[T | None, T]:
        """Does what `on_both` does, at once if it can. `work` reports to the function it gets."""
        if not self.runs_side_by_side:
            return self.on_both(lambda model: work(model, self.advance))

        def run(model: Model, take_share: Callable[[], None]) -> T:
            def advance(share: float) -> None:
                take_share()
                self.advance(share)

            with self.running(model):
                return work(model, advance)

        theirs, ours = side_by_side([partial(run, model) for model in self.models])
        return theirs, ours

    def on_both(self, work: Callable[[Model], T]) -> tuple[T | None, T]:
        """Returns the reference's result and the candidate's."""
        results = []
        for model in self.models:
            with self.running(model):
                results.append(work(model))
        return results[0] if self.reference else None, results[-1]


class Probe(Protocol):
    def suits(self, model_class: Any) -> bool: ...

    def measure(self, trial: Trial) -> Measurement:
        """Raises `CannotRun` if the reference cannot be run, or a candidate that has none."""
