"""The folder of a run: its log, its plot, and its last checkpoints.

A checkpoint is a model folder that also holds the state of the run.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_port.files import disk, output
from eshkol_port.files.arrays import read_metadata, read_safetensors, write_safetensors
from eshkol_port.model.folder import fill_folder
from eshkol_port.model.model import Model
from eshkol_port.model.port import SOURCE_FILE
from eshkol_port.training.plot import write_plot

FORMAT_VERSION = 1
LOG_FILE, PLOT_FILE, STATE_FILE = "log.jsonl", "loss.svg", "state.safetensors"

_KEPT = 2
_CHECKPOINT = re.compile(r"step-(\d+)")
_UNFINISHED = ".unfinished"

Record = dict[str, Any]


@dataclass(frozen=True)
class State:
    """`facts` are what JSON can hold, and `history` the log so far."""

    facts: Mapping[str, Any]
    arrays: Mapping[str, np.ndarray]
    history: Sequence[Record]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


class RunFolder:
    """Of several processes, all read it, and only the one that `writes` changes it."""

    def __init__(self, path: Path, *, writes: bool = True) -> None:
        self.path, self.writes = path, writes

    def checkpoints(self) -> list[Path]:
        """Return them from the earliest on."""
        found = [x for x in self.path.glob("step-*") if _CHECKPOINT.fullmatch(x.name)]
        return sorted(found, key=step_of)

    def require_own(self) -> None:
        """Refuse a folder of other files, which must not be mixed with a run's or deleted."""
        if not self.path.exists():
            return
        ours = {*self.checkpoints(), *(self.path / x for x in (LOG_FILE, PLOT_FILE, _UNFINISHED))}
        is_run = self.path.is_dir() and (
            ours & {*self.path.iterdir()} or not any(self.path.iterdir())
        )
        if not is_run:
            message = f"{self.path} already exists and is not the folder of a run"
            raise EshkolError("output", message, hint="choose another name for the output")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs out. If this one fails with no checkpoint, it leaves nothing."""
        self.require_own()
        if not self.writes:
            yield
            return
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
        with disk.locked(self.path) as is_ours:
            if is_ours is False:
                hint = "wait for it, or choose another name for the output"
                raise EshkolError("output", f"another run is using {self.path}", hint=hint)
            try:
                yield
            except BaseException:
                if not self.checkpoints():
                    self.clear()
                raise

    def wrote(self, folder: Path) -> bool:
        """Return whether `folder` is an earlier result of this run, with its source as it was."""

        def marks(inside: Path) -> tuple[bytes, bytes]:
            first_step = (inside / LOG_FILE).read_bytes().partition(b"\n")[0]
            return first_step, (inside / SOURCE_FILE).read_bytes()

        with suppress(OSError, IndexError):
            return marks(folder) == marks(self.checkpoints()[-1])
        return False

    def clear(self) -> None:
        """Remove what a run wrote, and the folder if that was all."""
        self.remove_after(-1)
        shutil.rmtree(self.path / _UNFINISHED, ignore_errors=True)
        for name in (LOG_FILE, PLOT_FILE):
            (self.path / name).unlink(missing_ok=True)
        if self.path.is_dir() and not any(self.path.iterdir()):
            self.path.rmdir()

    def remove_after(self, step: int) -> None:
        for each in self.checkpoints() if self.writes else ():
            if step_of(each) > step:
                self._remove(each)

    def _remove(self, checkpoint: Path) -> None:
        """It loses its name first, so that no half of one can be taken for a whole."""
        shutil.rmtree(self.path / _UNFINISHED, ignore_errors=True)
        shutil.rmtree(checkpoint.rename(self.path / _UNFINISHED), ignore_errors=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EshkolError) as error:
            shutil.rmtree(self.path / _UNFINISHED, ignore_errors=True)
            reason = getattr(error, "strerror", None) or getattr(error, "message", error)
            kept = [f"{each} is whole: make room, and --resume" for each in self.checkpoints()]
            message = f"cannot write in {self.path}: {reason}"
            raise EshkolError("output", message, hint=kept[-1] if kept else None) from None

    def start_log(self, history: Sequence[Record]) -> None:
        if self.writes:
            with self._writing():
                (self.path / LOG_FILE).write_text(_lines(history), "utf-8")

    def log(self, record: Record) -> None:
        if self.writes:
            with self._writing(), (self.path / LOG_FILE).open("a", encoding="utf-8") as file:
                file.write(_lines([record]))

    def plot(self, history: Sequence[Record]) -> None:
        if self.writes and history:
            with self._writing(), output.new_file(self.path / PLOT_FILE, force=True) as draft:
                write_plot(history, draft)

    def save(self, step: int, model: Model, state: State) -> Path:
        """The earlier checkpoints stay until this one is whole and on the disk."""
        target, draft = self.path / f"step-{step}", self.path / _UNFINISHED
        if not self.writes or target.exists():
            return target
        with self._writing():
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            fill_folder(model._port(), draft, target)
            facts = json.dumps({"format_version": FORMAT_VERSION, **state.facts})
            write_safetensors(draft / STATE_FILE, state.arrays, {"eshkol.run": facts})
            (draft / LOG_FILE).write_text(_lines(state.history), "utf-8")
            disk.flush(*draft.rglob("*"), draft)
            draft.rename(target)
            disk.flush(self.path)
            for old in self.checkpoints()[:-_KEPT]:
                self._remove(old)
        return target

    def load(self, checkpoint: Path) -> State:
        try:
            facts = json.loads(read_metadata(checkpoint / STATE_FILE)["eshkol.run"])
            history = [*map(json.loads, (checkpoint / LOG_FILE).read_text("utf-8").splitlines())]
            if (version := facts["format_version"]) <= FORMAT_VERSION:
                return State(facts, read_safetensors(checkpoint / STATE_FILE), history)
        except (OSError, ValueError, KeyError, TypeError, EshkolError) as error:
            message = f"the checkpoint {checkpoint} is damaged: {getattr(error, 'message', error)}"
            raise EshkolError("folder", message, hint="remove it, to use the one before") from None
        message = f"{checkpoint} has format version {version}; this release reads {FORMAT_VERSION}"
        raise EshkolError("folder", message, hint="upgrade eshkol-port")


def _lines(history: Sequence[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in history)
