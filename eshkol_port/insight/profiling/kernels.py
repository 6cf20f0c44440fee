"""The kernels of a compiled program, read from its HLO: where each is from, and what it moves."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")
_ORIGIN = re.compile(r'op_name="([^"]*)"')

_FREE = "parameter", "constant", "bitcast", "broadcast", "tuple", "get-tuple-element"
_HOLDERS = "while", "conditional", "call"
_PICKERS = {"gather", "slice", "dynamic-slice", "dynamic-update-slice"}
_READERS_OF_ALL = {"dot", "convolution", "reduce", "reduce-window", "custom-call", "sort"}


class _Instruction(NamedTuple):
    opcode: str
    arrays: list[tuple[int, float]]  # The count of elements, and the bytes of each.
    operands: list[str]
    callees: list[str]
    origin: str


class Kernel(NamedTuple):
    """`origins` has the scope of each instruction that was fused into it."""

    origins: str
    bytes_read: float
    bytes_written: float
    holds_others: bool


class Kernels:
    def __init__(self, text: str) -> None:
        self._instructions: dict[str, _Instruction] = {}
        self._computations: dict[str, list[_Instruction]] = {}
        body: list[_Instruction] = []
        for line in text.splitlines():
            if opening := _COMPUTATION.fullmatch(line):
                body = self._computations[opening[1]] = []
            elif parts := _INSTRUCTION.fullmatch(line):
                self._instructions[parts[1]] = instruction = _read(*parts.groups()[1:])
                body.append(instruction)

    def __contains__(self, name: str) -> bool:
        return name in self._instructions

    def __getitem__(self, name: str) -> Kernel:
        outer = self._instructions[name]
        parts = [*self._parts(outer)]
        origins = " ".join(each.origin for each in parts if each.opcode not in _FREE)
        if outer.opcode in _HOLDERS:
            return Kernel(origins, 0, 0, True)
        opcodes = {each.opcode for each in parts}
        # An update in place writes only what it is given, and a gather reads only what it takes.
        updates = [x.operands[1] for x in parts if x.opcode == "dynamic-update-slice"]
        written = self._arrays(updates) or outer.arrays
        takes_part = opcodes & _PICKERS and not opcodes & _READERS_OF_ALL
        most = sum(count for count, _ in written) if takes_part else math.inf
        read = sum(min(count, most) * width for count, width in self._arrays(outer.operands))
        return Kernel(origins, read, sum(count * width for count, width in written), False)

    def _parts(self, instruction: _Instruction) -> Iterator[_Instruction]:
        yield instruction
        for callee in instruction.callees:
            for inner in self._computations.get(callee, ()):
                yield from self._parts(inner)

    def _arrays(self, names: list[str]) -> list[tuple[int, float]]:
        return [array for name in names for array in self._instructions[name].arrays]


def _read(type_: str, opcode: str, operands: str, settings: str) -> _Instruction:
    arrays = [
        (math.prod(map(int, filter(None, shape.split(",")))), int(bits or 8) / 8)
        for bits, shape in _ARRAY.findall(type_)
    ]
    origin = " ".join(_ORIGIN.findall(settings))
    return _Instruction(opcode, arrays, _NAME.findall(operands), _NAME.findall(settings), origin)
