"""One function on one backend and dtype, beside its reference."""

import contextlib
import dataclasses
import functools
import inspect
import linecache
import math
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType

import numpy as np

import bnncore
from bnn_conformance.comparison.blame import NOISE, Blame, Replay
from bnn_conformance.comparison.machine import Machine
from bnn_conformance.comparison.measure import Expected
from bnn_conformance.comparison.truth import Truth, call, traced
from bnn_conformance.reference.scalars import Raw, mp
from bnn_conformance.reference.tape import Tape, limits

DTYPES = ("float16", "bfloat16", "float32", "float64")
_CORE = Path(bnncore.__file__).parent


def _lines_run(file: str, run: Callable[[], object]) -> list[int]:
    """The lines of one file that a call runs, in order, up to any exception."""
    lines = []

    def follow(frame: FrameType, event: str, argument: object) -> Raw:
        if frame.f_code.co_filename != file:
            return None
        if event == "line":
            lines.append(frame.f_lineno)
        return follow

    before = sys.gettrace()
    sys.settrace(follow)
    try:
        with contextlib.suppress(Exception):
            run()
    finally:
        sys.settrace(before)
    return lines


def _called_on(file: str, line: int) -> str:
    """The name of the first function that a line of source calls."""
    found = re.search(r"(\w+)\(", linecache.getline(file, line))
    return found[1] if found else ""


@dataclasses.dataclass(eq=False)
class Trial:
    """A call on a machine. Make it, and ask for its `blame`, while the machine is running."""

    function: Callable[..., object]
    arguments: Sequence[Raw]
    machine: Machine
    truth: Truth
    elementwise: bool | None

    def __post_init__(self) -> None:
        with mp.workdps(self.truth.digits or 15):
            self.expected = {
                name: Expected(
                    value.exact,
                    not value.mixed if self.elementwise is None else self.elementwise,
                    self.machine.dtype,
                )
                for name, value in self.truth.outputs.items()
            }
        self.raised: Exception | None = None
        self.found: dict[str, Raw] = {}
        self.other_dtypes: dict[str, str] = {}
        try:
            self.found = self._run()
        except Exception as error:
            self.raised = error
        shapes = [
            {name: x.shape for name, x in found.items()}
            for found in (self.found, {k: x.values for k, x in self.expected.items()})
        ]
        self.problem = ""
        if self.raised:
            self.problem = f"It raised {type(self.raised).__name__}: {self.raised}"
        elif shapes[0] != shapes[1]:
            self.problem = f"Its shapes are {shapes[0]}, but the reference's are {shapes[1]}."
        self.errors = {
            name: self.expected[name].errors(x)
            for name, x in self.found.items()
            if not self.problem
        }
        self.error = max((float(x.max(initial=0)) for x in self.errors.values()), default=math.inf)

    def _run(self) -> dict[str, Raw]:
        found = call(self.function, self.arguments, self.machine.array)
        xp = self.machine.ops.xp
        others = {own for own in DTYPES if hasattr(xp, own)} - {self.machine.dtype}
        self.other_dtypes = {
            name: own
            for name, x in found.items()
            for own in others
            if hasattr(x, "dtype") and x.dtype == getattr(xp, own)
        }
        return {name: self.machine.host(x) for name, x in found.items()}

    @property
    def doubt(self) -> str:
        """Why a small error would prove nothing, if it would not."""
        if self.truth.digits is None and self.machine.dtype == "float64":
            return "The reference has no more digits than float64."
        if not any(np.isfinite(x.values).any() for x in self.expected.values()):
            return "The reference has no finite entry."
        return ""

    def location(self, tolerance: float) -> str:
        """Say which entry is the worst, and over which inputs the error exceeds `tolerance`."""
        if self.problem:
            return self.problem
        name = max(self.errors, key=lambda name: self.errors[name].max(initial=0))
        errors = self.errors[name]
        at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        found, wanted = self.found[name][at], self.expected[name].values[at]
        words = f"{name}{list(at) or ''} is {found:.9g}, and should be {wanted:.9g}."
        if errors.ndim:
            wrong = errors > tolerance
            words += f" {wrong.sum()} of {wrong.size} entries are beyond the tolerance"
            for index, x in enumerate(self.arguments):
                if np.shape(x) == wrong.shape and wrong.any() and self.expected[name].elementwise:
                    words += f", with argument {index} from {x[wrong].min():.6g}"
                    words += f" to {x[wrong].max():.6g}"
            words += "."
        return words

    @functools.cached_property
    def blame(self) -> Blame:
        """Where most of the digits went."""
        function = inspect.unwrap(getattr(self.function, "func", self.function))
        code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
        file, first = (code.co_filename, code.co_firstlineno) if code else ("", 0)
        name = getattr(function, "__name__", type(function).__name__)
        harmless = self.error <= NOISE * limits(self.machine.dtype)[0]
        blame = self._replayed()
        if self.raised and (blame is None or blame.cause != "formula"):
            frames = traceback.extract_tb(self.raised.__traceback__)
            line = next((f.lineno or 0 for f in reversed(frames) if f.filename == file), first)
            return Blame(_called_on(file, line) or name, file, line, "exception", self.problem)
        if harmless:
            return blame or Blame(name, file, first, "rounding", f"{name} loses nothing.")
        if blame and Path(blame.file).is_relative_to(_CORE):  # which never asks for the library
            return blame
        # A function may choose its code by the library, and then the tape holds another branch.
        source = blame.file if blame else file
        native = _lines_run(source, self._run)
        if blame and blame.line in native:
            return blame
        shared = set(_lines_run(source, self._run_reference))
        own = [line for line in native if line not in shared and _called_on(source, line)]
        if blame and blame.cause == "kernel":
            for line in own:
                if blame.operation in linecache.getline(source, line):
                    return dataclasses.replace(blame, line=line)
        if own:
            name, file, first = _called_on(source, own[-1]), source, own[-1]
        words = f"{name} is the likeliest place, but the reference cannot follow the backend here."
        return Blame(name, file, first, "untraced", words)

    def _run_reference(self) -> object:
        if self.truth.tape:
            tape = Tape(None, self.machine)
            return traced(self.function, self.arguments, tape, self.machine.dtype)
        return call(self.function, self.arguments, np.array)

    def _replayed(self) -> Blame | None:
        """The blame that the tape gives, if playing it on the backend shows the same error."""
        tape = self.truth.tape
        if tape is None or (self.problem and not self.raised):
            return None
        ends = [(self.truth.outputs[name], x) for name, x in self.expected.items()]
        with tape.running():
            replay = Replay(tape, self.machine, ends)
            if not replay.steps or replay.error_from(0) < min(self.error, 1) / 100:
                return None
            blame = replay.blame(self.error)
        if self.doubt and blame.cause == "formula":
            words = (
                f"{blame.operation} is where it parts from the reference, which may be as wrong."
            )
            return dataclasses.replace(blame, cause="untraced", explanation=words)
        return blame
