"""The tasks of the stage `round`. Each runs the source model, so importing this loads torch."""

import hashlib
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from weighbridge.checkpoint import Checkpoint, Tensor
from weighbridge.contract.error_codes import ErrorCode
from weighbridge.contract.errors import StorageError
from weighbridge.contract.request import Calibration
from weighbridge.quality.model_run import Shelves, require_language_model, run_model
from weighbridge.rounding.blocks import BlockRounder, Cursor
from weighbridge.rounding.output import Grids, Output
from weighbridge.rounding.own_text import sample_passages
from weighbridge.rounding.schedule import (
    FEW_TOKENS,
    PASSAGE_TOKENS,
    Task,
    calibration_tokens,
    passage_count,
    passages_at_once,
)
from weighbridge.rounding.scratch import open_scratch
from weighbridge.rounding.sensitivity import Sensitivity
from weighbridge.runner.classes import load_config
from weighbridge.runner.devices import choose_device
from weighbridge.runner.faults import CannotRun, attempt
from weighbridge.runner.memory import Footprint, run_within_memory
from weighbridge.runner.models import Model, load_model
from weighbridge.runner.passes import Batch, Steps, batches
from weighbridge.runner.processors import load_tokenizer
from weighbridge.runner.session import torch_session
from weighbridge.runner.shelves import fetch, store
from weighbridge.runner.texts import BATCH_TOKENS, Tokens, context_length, cut_windows, make_windows
from weighbridge.stages import workspace
from weighbridge.stages.lanes import EarlierWork, WorkspaceShelf
from weighbridge.stages.mixing import MixSearch, mixer_of
from weighbridge.stages.rounded import (
    FOLDER,
    RoundedWriter,
    RoundProgress,
    TriedMix,
    fetchers_of,
    load_lists,
    put_file,
)
from weighbridge.stages.state import JobState
from weighbridge.storage.locations import join, open_folder
from weighbridge.writing.engine import write_file
from weighbridge.writing.grids import Grid

Advance = Callable[[float], None]
Changes = dict[str, Any]


def run_task(
    state: JobState, task: Task, progress: RoundProgress, advance: Advance
) -> RoundProgress:
    with torch_session():
        if task == state.summary.tasks[0]:
            require_language_model(state.source)
        runner = _Runner(state, task, progress)
        if task.kind == "try":
            return runner.try_mix(advance)
        work = {"sample": runner.sample, "weigh": runner.weigh, "round": runner.round}[task.kind]
        device = choose_device(state.request.device)

        def run_within(footprint: Footprint, advance: Advance) -> Changes:
            model = load_model(state.source, device, footprint.resident, footprint.prefetch_bytes)
            model.loader.may_be_rough = True
            with attempt("it does not run"):
                return work(model, footprint, advance)

        # Only sampling reads each weight often enough to keep them all.
        changes = run_within_memory(
            run_within, [state.source], device, advance, task.kind == "sample"
        )
        return progress.model_copy(update=changes)


@dataclass
class _Runner:
    state: JobState
    task: Task
    progress: RoundProgress

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.state.source)

    @cached_property
    def _context(self) -> int:
        return context_length(load_config(self.state.source))

    @cached_property
    def _windows(self) -> list[Tokens]:
        state, field = self.state, "calibration.text_uri"
        count = calibration_tokens(state.request)
        if field in state.inputs:
            most = (state.request.calibration or Calibration()).tokens
            every = make_windows(self._tokenizer, state.texts(field), most, self._context, field)
            windows = every if count == most else _spread(every, count)
        else:
            files = (workspace.find(state.job, name) for name in self.progress.passages)
            tokens = [token for file in files for token in json.loads(file.read_all())]
            windows = cut_windows(self._tokenizer, [*tokens, tokens[0]], count, self._context)
        return [window[:-1] for window in windows]

    def _text_record(self) -> Changes:
        content = json.dumps(self._windows, separators=(",", ":")).encode()
        return {
            "tokens": sum(map(len, self._windows)),
            "sha256": hashlib.sha256(content).hexdigest(),
        }

    @cached_property
    def _mix(self) -> set[str]:
        return MixSearch(self.state, self.progress).next_mix() or set()

    def sample(self, model: Model, footprint: Footprint, advance: Advance) -> Changes:
        # Long openers run on for as long as the shortest one does, so they need twice the room.
        length = max(2, min(PASSAGE_TOKENS, self._context // 2))
        count = passage_count(self.state.request) * PASSAGE_TOKENS // length
        size = passages_at_once(self.state.source)
        every = [range(start, min(start + size, count)) for start in range(0, count, size)]
        own, tokens = [every[number] for number in self.task.share_of(len(every))], []
        for numbers in own:
            passages = sample_passages(
                model, self._tokenizer, numbers, length, lambda share: advance(share / len(own))
            )
            tokens += [token for passage in passages for token in passage]
        return {
            "passages": [
                *self.progress.passages,
                put_file(self.state.job, json.dumps(tokens).encode()),
            ]
        }

    def weigh(self, model: Model, footprint: Footprint, advance: Advance) -> Changes:
        mixer, every = (
            mixer_of(self.state),
            batches(_spread(self._windows, FEW_TOKENS), BATCH_TOKENS),
        )
        own = self.task.share_of(len(every))
        group_of = {
            weight.name: group for group, weights in mixer.groups.items() for weight in weights
        }
        grids, steps = (
            Grids(self.state.source, model.loader.pool),
            Steps(3 * len(own) * len(group_of), advance),
        )

        def grids_of(weight: Tensor) -> tuple[Grid, Grid]:
            low = mixer.high if group_of[weight.name] in mixer.always_high else mixer.low
            return grids.of(weight, low), grids.of(weight, mixer.high)

        with open_scratch(model.loader.device) as scratch:
            is_calibrated = self.state.request.rounding != "nearest"
            found = Sensitivity(model, scratch, group_of, grids_of, is_calibrated, steps.take)
            for number in own:
                found.add(every[number], seed=number)
        costs = dict(self.progress.costs)
        for name, (low, high) in found.costs.items():
            earlier = costs.get(group_of[name], (0, 0))
            costs[group_of[name]] = earlier[0] + low, earlier[1] + high
        tokens = sum(len(window) for number in own for window in every[number])
        return {
            "costs": costs,
            "weighed_tokens": self.progress.weighed_tokens + tokens,
            **self._text_record(),
        }

    def round(self, model: Model, footprint: Footprint, advance: Advance) -> Changes:
        state, device, progress = self.state, model.loader.device, self.progress
        schemes = (
            mixer_of(state).design(self._mix).roundable
            if state.request.has_budget
            else state.roundable()
        )
        share, writer = self.task.share_of(len(model.blocks)), RoundedWriter(state.job)
        output = Output(Grids(state.source, model.loader.pool), schemes, device, writer.add)
        earlier, made = WorkspaceShelf(state.job, dict(progress.states)), WorkspaceShelf(state.job)
        with open_scratch(device) as scratch:

            def resume(number: int, batch: Batch) -> Cursor:
                if self.task.number == 0:
                    return Cursor(batch)
                if (stored := fetch(earlier, str(number), device)) is None:
                    raise StorageError(
                        ErrorCode.STORAGE_ERROR,
                        f"{state.job.workspace} has lost the hidden states; retry the job",
                    )
                done, *held = stored
                return Cursor(
                    batch, done, *(None if each is None else scratch.hold(each) for each in held)
                )

            cursors = [resume(*each) for each in enumerate(batches(self._windows, BATCH_TOKENS))]
            is_compensated = state.request.rounding == "compensated"
            BlockRounder(
                model,
                scratch,
                output,
                is_compensated,
                footprint.block_bytes,
                lambda blocks: advance(blocks / max(len(share), 1)),
            ).run(cursors, share.stop)
            for number, cursor in enumerate(
                cursors if self.task.number < self.task.count - 1 else ()
            ):
                held = (each and each.get() for each in (cursor.values, cursor.drift))
                store(made, str(number), (cursor.blocks_done, *held))
        return {
            "states": made.files,
            "spent_files": list(progress.states.values()),
            "lists": [*progress.lists, writer.close()],
            **self._text_record(),
        }

    def try_mix(self, advance: Advance) -> RoundProgress:
        """Writes the mix to the workspace, and scores it as the verdict will."""
        state, request, lists = self.state, self.state.request, self.progress.lists
        mixed, place = state.with_mix(self._mix), f"{FOLDER}/{secrets.token_hex(12)}"
        candidate = _write_candidate(mixed, lists, join(state.job.workspace, place), advance)
        brief = request.model_copy(
            update={"validation": request.validation.model_copy(update={"prompts": ()})}
        )
        shelves = Shelves(EarlierWork(state, "reference", [], lambda _: advance(0)))
        run = run_model(
            state.reference,
            candidate,
            state.texts("validation.text_uri"),
            brief,
            False,
            shelves,
            advance,
        )
        open_folder(state.job.workspace).remove_all(place)
        if run.measurement is None or run.measurement.generation is None:
            failures = (
                f.message for f in (*run.loading.findings, *run.findings) if f.severity == "fail"
            )
            raise run.obstacle or CannotRun(
                f"its mix gives no KL ({next(failures, 'it does not run')})"
            )
        tried = TriedMix(
            high_groups=len(self._mix),
            output_bytes=mixed.summary.output_bytes,
            kl=run.measurement.generation.kl_mean,
            lists=lists,
        )
        progress = self.progress.model_copy(
            update={"trials": [*self.progress.trials, tried], "lists": []}
        )
        return progress.model_copy(
            update={"is_search_over": MixSearch(state, progress).next_mix() is None}
        )


def _spread(windows: list[Tokens], tokens: int) -> list[Tokens]:
    """Returns windows from all over the text, which hold about so many tokens."""
    count = min(len(windows), max(1, round(tokens / len(windows[0]))))
    return [windows[number * len(windows) // count] for number in range(count)]


def _write_candidate(
    state: JobState, lists: list[str], location: str, advance: Advance
) -> Checkpoint:
    folder, notes = open_folder(location), dict[str, Any]()
    rounded = fetchers_of(state.job, load_lists(state.job, lists))
    remote = any(file.remote for file in state.inputs["source"].files.values())
    for index, file in enumerate(state.summary.files):
        with folder.upload(file.name, file.size) as upload:
            notes |= write_file(
                state.segments(index)(), upload, remote, lambda _: advance(0), {}, rounded
            ).notes
            folder.commit(file.name, upload.finish())
    weights = {entry.name: folder.open(entry) for entry in folder.list().files}
    return state.candidate_of(weights, notes)
