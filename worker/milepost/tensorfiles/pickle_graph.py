"""Edits a pickle as a graph of its own opcodes. Nothing that the pickle names is looked up or called.

Cutting bytes out would not work: they may hold the first mention of an object that later opcodes refer back to.
"""

import pickletools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from milepost.tensorfiles.base import MAX_NAME_LENGTH, Budget, NotUnderstood

_MARK, _STOP, _PUT, _GET, _UNICODE, _LONG = b"(", b".", b"r", b"j", b"X", b"\x8a"
_PUTS, _GETS = ("BINPUT", "LONG_BINPUT", "MEMOIZE"), ("BINGET", "LONG_BINGET")
_SETS, _ADDS = ("SETITEM", "SETITEMS"), ("APPEND", "APPENDS", "ADDITEMS")
# These occur only in text protocols, in tuples that contain themselves, and with out-of-band buffers.
_REFUSED = ("PUT", "GET", "POP", "POP_MARK", "DUP", "NEXT_BUFFER", "READONLY_BUFFER")
_STEPS_PER_OPCODE, _MAX_FIELDS = 2, 32


class Change(NamedTuple):
    """An opcode that fills a value which already exists, such as SETITEMS or BUILD."""

    opcode: pickletools.OpcodeInfo
    operands: list["Value"]


@dataclass(eq=False, slots=True)
class Value:
    """One object of a pickle: the opcode that makes it, its operands, and the changes that fill it afterwards."""

    code: bytes
    plain: str | int | None = None
    operands: Sequence["Value"] = ()
    is_marked: bool = False
    is_memoized: bool = False
    changes: Sequence[Change] = ()

    @property
    def is_persistent(self) -> bool:
        return self.code == b"Q"

    def add(self, change: Change) -> None:
        if isinstance(self.changes, list):
            self.changes.append(change)
        else:  # Most values have none, and an empty list for each would take half as much memory again.
            self.changes = [change]

    def children(self) -> Iterator["Value"]:
        yield from self.operands
        for change in self.changes:
            yield from change.operands

    def pairs(self) -> Iterator[tuple["Value", "Value"]]:
        for opcode, operands in self.changes:
            if opcode.name in _SETS:
                yield from zip(operands[::2], operands[1::2], strict=False)

    def items(self) -> Iterator["Value"]:
        return (item for opcode, operands in self.changes if opcode.name in _ADDS for item in operands)

    def cut(self, is_unwanted: Callable[["Value", "Value"], bool]) -> None:
        """Remove the entries of a dict for which `is_unwanted(key, value)` is true."""
        for opcode, operands in self.changes:
            if opcode.name in _SETS:
                pairs = zip(operands[::2], operands[1::2], strict=False)
                operands[:] = [part for pair in pairs if not is_unwanted(*pair) for part in pair]

    def field(self, name: str) -> "Value":
        operands, position = self._place_of(name)
        return operands[position]

    def has_field(self, name: str) -> bool:
        return name in self._fields()

    def set_field(self, name: str, value: "Value") -> None:
        operands, position = self._place_of(name)
        operands[position] = value

    def _place_of(self, name: str) -> tuple[list["Value"], int]:
        if (place := self._fields().get(name)) is None:
            raise NotUnderstood
        return place

    def _fields(self) -> dict[str | int | None, tuple[list["Value"], int]]:
        """Where the values of an object's first fields lie. Its state is a dict, or two if its class has slots."""
        built = (operands[0] for opcode, operands in self.changes[-1:] if opcode.name == "BUILD")
        return {
            operands[position].plain: (operands, position + 1)
            for state in built
            for part in (state, *state.operands[:2])
            for opcode, operands in part.changes[:1]
            for position in range(0, min(len(operands) - 1, 2 * _MAX_FIELDS), 2)
            if opcode.name in _SETS
        }


def literal(plain: str | int) -> Value:
    if isinstance(plain, int):
        return Value(_LONG + b"\x08" + plain.to_bytes(8, "little", signed=True), plain)
    return Value(_UNICODE + len(data := plain.encode()).to_bytes(4, "little") + data, plain)


class Graph:
    """A parsed pickle, whose `root` can be edited and then dumped."""

    def __init__(self, data: bytes, budget: Budget) -> None:
        self._head = data[:2]
        self._stack: list[Value] = []
        self._marks: list[int] = []
        self._memo: list[Value] = []
        try:
            steps = pickletools.genops(data)
            if next(steps)[0].name != "PROTO":
                raise NotUnderstood
            last = next(steps)
            for following in steps:
                budget.spend(_STEPS_PER_OPCODE)
                self._step(last[0], last[1], data[last[2] : following[2]])
                last = following
            [self.root] = self._stack
        except (ValueError, LookupError, OverflowError, StopIteration) as error:
            raise NotUnderstood from error

    def _step(self, opcode: pickletools.OpcodeInfo, argument: Any, code: bytes) -> None:
        name, stack = opcode.name, self._stack
        if name in _PUTS:
            if name != "MEMOIZE" and argument != len(self._memo):  # Picklers number their memo in order.
                raise NotUnderstood
            self._memo.append(stack[-1])
            stack[-1].is_memoized = True
        elif name in _GETS:
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._marks.append(len(stack))
        elif name in _REFUSED or name == "PROTO":
            raise NotUnderstood
        elif name in (*_SETS, *_ADDS, "BUILD"):
            change = Change(opcode, self._operands(opcode, len(opcode.stack_before) - 1))
            stack[-1].add(change)
        elif name != "FRAME":  # Frames are optional, and their lengths would be wrong after a cut.
            operands = self._operands(opcode, len(opcode.stack_before))
            is_plain = type(argument) in (str, int) and len(code) <= MAX_NAME_LENGTH
            stack.append(Value(code, argument if is_plain else None, operands or (), _takes_a_mark(opcode)))

    def _operands(self, opcode: pickletools.OpcodeInfo, count: int) -> list[Value]:
        start = self._marks.pop() if _takes_a_mark(opcode) else len(self._stack) - count
        if not 0 <= start <= len(self._stack):
            raise NotUnderstood
        operands = self._stack[start:]
        del self._stack[start:]
        return operands

    def dump(self, on_persistent: Callable[[Value], None] = lambda _: None) -> bytes:
        """The edited pickle. `on_persistent` may change each reference to a storage just before it is written."""
        out, memo, written = bytearray(self._head), dict[Value, int](), set[Value]()

        def write_all(values: Sequence[Value], is_marked: bool, code: bytes) -> None:
            out.extend(_MARK * is_marked)
            for value in values:
                write(value)
            out.extend(code)

        def write(value: Value) -> None:
            if value in memo:
                out.extend(_GET + memo[value].to_bytes(4, "little"))
                return
            if value.operands:
                if value in written:  # A cycle, which the pickle used to enter through an entry that was cut.
                    raise NotUnderstood
                written.add(value)
            if value.is_persistent:
                on_persistent(value)
            write_all(value.operands, value.is_marked, value.code)
            if value.is_memoized:
                out.extend(_PUT + memo.setdefault(value, len(memo)).to_bytes(4, "little"))
            for opcode, operands in value.changes:
                if operands:
                    write_all(operands, _takes_a_mark(opcode), opcode.code.encode("latin-1"))

        try:
            write(self.root)
        except RecursionError:
            raise NotUnderstood from None
        return bytes(out + _STOP)


def _takes_a_mark(opcode: pickletools.OpcodeInfo) -> bool:
    return pickletools.markobject in opcode.stack_before
