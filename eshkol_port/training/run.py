"""A run: steps, with validation, a log and checkpoints between them."""

from __future__ import annotations

import json
import math
import signal
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_port.data.examples import LABELS, Batch, Examples
from eshkol_port.model.folder import read_folder
from eshkol_port.model.model import Model
from eshkol_port.training.checkpoints import Record, RunFolder, State, step_of
from eshkol_port.training.options import Options
from eshkol_port.training.stepping import NotFinite, Trainer, Weights

_SECONDS_BETWEEN_CHECKPOINTS = 600


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a request to terminate, after which the run was saved in `checkpoint`."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(f"the run is saved in {checkpoint}")
        self.checkpoint = checkpoint


@dataclass
class _Best:
    """The weights that have had the lowest validation loss."""

    step: int
    loss: float
    params: Weights


@contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    """The first signal waits for the step to end. A second acts at once."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    before = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM) if is_main}
    if is_main and hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        before[signal.SIGHUP] = signal.SIG_DFL  # Under nohup it is ignored, and stays so.

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def note(number: int, _: Any) -> None:
        received.append(number)
        restore()

    for number in before:
        signal.signal(number, note)
    try:
        yield received
    finally:
        restore()


class Run:
    """`identity` holds all that a run must share with the one that it resumes."""

    def __init__(
        self,
        trainer: Trainer,
        examples: Examples,
        size: int,
        steps: int,
        options: Options,
        identity: Mapping[str, Any],
        folder: RunFolder | None,
    ) -> None:
        self.trainer, self.examples, self.options = trainer, examples, options
        self.size, self.steps, self.identity = size, steps, json.loads(json.dumps(identity))
        self.history: list[Record] = []
        self.notes: list[str] = []
        self.loss_before = math.nan
        self.best: _Best | None = None
        self.folder = folder
        self.measured: list[Batch] = []
        epoch = math.ceil(len(examples.training) / (size * options.accumulate))
        self._eval_every = options.eval_every or epoch

    def note(self, *texts: str) -> None:
        self.notes += texts
        for text in texts if self.options.on_note else ():
            self.options.on_note(text)  # type: ignore[misc]

    def start(self, measured: list[Batch]) -> None:
        """Take up the last checkpoint, if there is one and that is asked."""
        self.measured = measured
        saved = self.folder.checkpoints() if self.folder else []
        if self.folder and saved and not (self.options.resume or self.options.force):
            hint = "go on with --resume, or start again with --force"
            raise EshkolError("output", f"{self.folder.path} holds an earlier run", hint=hint)
        saved = saved if self.options.resume else []
        if self.folder and saved:
            self._restore(self.folder.load(saved[-1]), saved[-1])
            self.note(f"the run goes on from {saved[-1]}")
        elif self.options.resume:
            self.note("there is no checkpoint, so the run starts from the beginning")
        digest = zlib.crc32(json.dumps([self.identity, self.steps]).encode())
        if len({*map(tuple, self.trainer.placement.of_each([digest, self.trainer.steps]))}) > 1:
            hint = "give each the same model, data and options, and one shared folder for the run"
            raise EshkolError("usage", "the processes do not have the same run", hint=hint)
        if not saved:
            self.loss_before = self.trainer.measure(measured)["loss"]
            if self.folder:
                self.folder.remove_after(-1)

    def finish(self) -> None:
        """Take the remaining steps."""
        if not self.folder:
            self._advance([])
            return
        self.folder.start_log(self.history)
        try:
            with _noting_interrupts() as received:
                self._advance(received)
        except NotFinite as error:
            self._keep_last_good_state(error)
            raise
        try:
            if self.options.save_every or self.options.resume:
                self._save()
            self.folder.plot(self.history)
        except NotFinite:
            raise
        except EshkolError as error:  # There may still be room for the model.
            self.note(error.message)

    def _batches(self) -> Iterator[list[Batch]]:
        """Yield those of each step from the present one on."""
        options, skipped = self.options, self.trainer.steps * self.options.accumulate
        drawn = self.examples.training.forever(self.size, options.order_seed, skipped)
        while True:
            yield [*map(self.examples.batch, islice(drawn, options.accumulate))]

    def _advance(self, interrupts: list[int]) -> None:
        trainer, options, saved_at = self.trainer, self.options, time.monotonic()
        batches = self._batches()
        while trainer.steps < self.steps and not self._has_lost_patience():
            self._step(next(batches))
            if not self.folder:
                continue
            is_late = time.monotonic() - saved_at > _SECONDS_BETWEEN_CHECKPOINTS
            is_due = trainer.steps % options.save_every == 0 if options.save_every else is_late
            must_stop, must_save = trainer.placement.of_each([len(interrupts), is_due]).max(0)
            if must_stop or must_save:
                checkpoint = self._save()
                if must_stop or is_late:
                    self.folder.plot(self.history)
                saved_at = time.monotonic() if is_late else saved_at
                if must_stop:
                    raise Interrupted(checkpoint)

    def _step(self, batches: list[Batch]) -> None:
        start = time.monotonic()
        loss, length = self.trainer.step(batches)
        step = self.trainer.steps
        record: Record = {"step": step, "loss": loss, "gradient_norm": length}
        record["seconds"] = round(time.monotonic() - start, 4)
        self.history.append(record)
        if self.examples.held_out and (step % self._eval_every == 0 or step == self.steps):
            record["validation"] = self._validated()
        if self.folder:
            self.folder.log(record)
        if self.options.progress:
            self.options.progress(step, self.steps, loss)

    def _validated(self) -> dict[str, float]:
        assert self.examples.held_out
        batches = self.examples.held_out.once(self.size)
        whole = (x for x in batches if self.trainer.objective.takes(len(next(iter(x.values())))))
        found = self.trainer.measure(map(self.examples.batch, whole))
        if self.options.patience and (not self.best or found["loss"] < self.best.loss):
            params = self.trainer.placement.gathered(self.trainer.params)
            self.best = _Best(self.trainer.steps, found["loss"], jax.tree.map(np.array, params))
        return found

    def _has_lost_patience(self) -> bool:
        if not (self.best and self.options.patience):
            return False
        return self.trainer.steps - self.best.step >= self.options.patience * self._eval_every

    def result(self) -> tuple[Model, dict[str, float]]:
        """Return the trained model, and how it did in validation."""
        if self.best and self.best.step != self.trainer.steps:
            self.note(f"the weights are those of step {self.best.step}, where validation was best")
            self.trainer.restore(self.best.params, self.trainer.snapshot()[1])
        step = self.best.step if self.best else self.trainer.steps
        params = self.trainer.placement.gathered(self.trainer.params)
        return self._model(params, step), self.history[step - 1].get("validation", {})

    def _model(self, params: Weights, steps: int) -> Model:
        classes = self.examples.classes
        return self.trainer.result(params, steps, {LABELS: json.dumps(classes)} if classes else {})

    def _keep_last_good_state(self, error: NotFinite) -> None:
        """One batch may be at fault. If it is the weights, the state before them is kept."""
        assert self.folder
        with suppress(EshkolError):  # The disk may be full.
            try:
                self.trainer.measure(self.measured)
            except NotFinite:
                self._go_back_to(max(0, self.trainer.steps - 1))
            if self.trainer.steps:
                self._save()
                self.folder.plot(self.history)
        if kept := [x for x in self.folder.checkpoints() if step_of(x) <= self.trainer.steps]:
            error.hint = f"{error.hint}; the last good state is {kept[-1]}"

    def _go_back_to(self, step: int) -> None:
        """No copy of the weights is held for this, so the steps since a checkpoint are repeated."""
        assert self.folder
        self.folder.remove_after(step)
        history, best = self.history[:step], self.best
        if earlier := [x for x in self.folder.checkpoints() if step_of(x) <= step]:
            self._restore(self.folder.load(earlier[-1]), earlier[-1])
        else:
            self.trainer.reset()
        for batches in islice(self._batches(), step - self.trainer.steps):
            self.trainer.step(batches)
        self.history, self.best = history, best if best and best.step <= step else None

    def _save(self) -> Path:
        assert self.folder
        trainer, best = self.trainer, self.best
        params, state = trainer.snapshot()
        # The model folder has the weights, unless they are kept wider here.
        arrays = {f"wide.{p}": x for p, x in params.items() if x.dtype != trainer.dtypes[p]}
        arrays |= {f"optimizer.{n}": x for n, x in enumerate(state)}
        arrays |= {f"best.{path}": x for path, x in best.params.items()} if best else {}
        facts = {
            "identity": self.identity,
            "step": trainer.steps,
            "loss_before": self.loss_before,
            "best": best and [best.step, best.loss],
            "scale": trainer.scale and [trainer.scale.factor, trainer.scale.steps],
        }
        model = self._model(params, trainer.steps)
        return self.folder.save(trainer.steps, model, State(facts, arrays, self.history))

    def _restore(self, state: State, checkpoint: Path) -> None:
        trainer, facts, arrays = self.trainer, state.facts, state.arrays
        if changed := [x for x in self.identity if self.identity[x] != facts["identity"].get(x)]:
            message = f"{checkpoint} is from a run that differs in its {listing(changed)}"
            hint = "resume with what that run was given, or start again with --force"
            raise EshkolError("usage", message, hint=hint)
        if facts["step"] > self.steps:
            message = f"{checkpoint} is past the {counted(self.steps, 'step')} that are asked"
            raise EshkolError("usage", message, hint="ask for more, or start again with --force")
        stored = read_folder(checkpoint).weights
        count = sum(name.startswith("optimizer.") for name in arrays)
        trainer.restore(
            {path: arrays.get(f"wide.{path}", stored[path]) for path in trainer.params},
            [arrays[f"optimizer.{n}"] for n in range(count)],
        )
        trainer.steps, self.loss_before = facts["step"], facts["loss_before"]
        self.history = list(state.history)
        if trainer.scale:
            trainer.scale.factor, trainer.scale.steps = facts["scale"]
        if facts["best"] and self.options.patience:
            step, loss = facts["best"]
            self.best = _Best(step, loss, {path: arrays[f"best.{path}"] for path in trainer.params})
