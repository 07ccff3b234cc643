"""Reads a pickle as inert data. Nothing that it names is imported, looked up or called."""

import io
import pickletools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from milepost.tensorfiles.base import BeyondLimit, Budget, NotUnderstood

_LONGEST_STRING = 4096


class Global(NamedTuple):
    """A class or function that a pickle names."""

    module: str
    name: str


@dataclass(eq=False, slots=True)
class PickleNode:
    """A dict, list or set, or a call that is recorded and not made. A dict's keys are never hashed."""

    function: Any = None
    arguments: Any = ()
    state: Any = None
    pairs: Sequence[tuple[Any, Any]] = ()
    items: Sequence[Any] = ()

    @property
    def called(self) -> str | None:
        return self.function.name if isinstance(self.function, Global) else None

    def attributes(self, budget: Budget) -> dict[str, Any]:
        """An object's fields, whether its class keeps them in `__dict__` or in slots."""
        parts = self.state[:2] if type(self.state) is tuple else (self.state,)
        states = [part for part in parts if isinstance(part, PickleNode)]
        budget.spend(1 + sum(len(state.pairs) for state in states))
        return {key: value for state in states for key, value in state.pairs if isinstance(key, str)}


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle; in torch, a storage."""

    id: Any


class CutShort(NotUnderstood):
    """The data ends before the pickle does."""


class ParsedPickle(NamedTuple):
    """A pickle's top object, and all its references to storages."""

    root: Any
    persistent: list[Persistent]


_SMALL = frozenset(["BININT", "BININT1", "BININT2", "FLOAT", "BINFLOAT", "NONE"])
_INTEGERS = frozenset(["INT", "LONG", "LONG1", "LONG4"])
_STRINGS = frozenset(
    ["STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"]
)
_BYTES = frozenset(["BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"])
_MAKE_NODES = frozenset(
    ["REDUCE", "NEWOBJ", "NEWOBJ_EX", "EMPTY_DICT", "EMPTY_LIST", "EMPTY_SET", "DICT", "LIST", "FROZENSET"]
)
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_UNSET = object()


def walk(stream: io.BytesIO, budget: Budget | None = None) -> ParsedPickle:
    """Parse one pickle, and leave the stream just after it.

    Values that cannot be a name, path or size become None: bytes, long strings, and integers of more than 64 bits.
    """
    machine, budget = _Machine(), budget or Budget(len(stream.getvalue()))
    stack, memo, steps = machine.stack, list[Any](), 0
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            name, value = opcode.name, cast(Any, argument)
            if (steps := steps + 1) > budget.steps:
                raise BeyondLimit
            if name == "MEMOIZE":
                memo.append(stack[-1])
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                if value < 0 or memo[value] is _UNSET:
                    raise KeyError(name)
                stack.append(memo[value])
            elif name in _SMALL:
                stack.append(value)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT"):
                if not 0 <= value < len(memo) + budget.steps - steps:
                    raise KeyError(name)
                # Picklers number their memo in order. It is a list, since a file could make a dict's keys collide.
                if (gap := value + 1 - len(memo)) > 0:
                    memo += [_UNSET] * gap
                    steps += gap - 1
                memo[value] = stack[-1]
            elif name in _STRINGS:
                stack.append(value if len(value) <= _LONGEST_STRING else None)
                steps += 1 + len(stack[-1] or "") // 16
            elif name in _INTEGERS:
                stack.append(value if value.bit_length() <= 64 else None)
            elif name in _BYTES:
                stack.append(None)
            elif name == "GLOBAL":
                stack.append(Global(*value[:_LONGEST_STRING].split(" ", 1)))
                steps += 3 + len(value) // 16
            elif name not in ("PROTO", "FRAME", "STOP"):
                machine.step(name)
                steps += name in _MAKE_NODES
        return ParsedPickle(stack.pop(), machine.persistent)
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise (NotUnderstood if stream.read(1) else CutShort) from error
    finally:
        budget.steps -= steps


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistent: list[Persistent] = []
        self._marks: list[int] = []

    def step(self, name: str) -> None:
        stack = self.stack
        match name:
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(_TUPLES[name])))
            case "REDUCE" | "NEWOBJ":
                stack.append(PickleNode(*self._take(2)))
            case "NEWOBJ_EX":
                stack.append(PickleNode(*self._take(3)[:2]))
            case "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append(PickleNode())
            case "BINPERSID":
                self.persistent.append(Persistent(stack.pop()))
                stack.append(self.persistent[-1])
            case "STACK_GLOBAL":
                if not all(isinstance(part, str) for part in stack[-2:]):
                    raise TypeError(name)
                stack.append(Global(*self._take(2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "SETITEM" | "SETITEMS" | "DICT":
                flat = self._take(2) if name == "SETITEM" else self._marked()
                node = self._container(new=name == "DICT")
                node.pairs = node.pairs or []
                node.pairs.extend(zip(flat[::2], flat[1::2], strict=True))
            case "APPEND" | "APPENDS" | "ADDITEMS" | "LIST" | "FROZENSET":
                items = self._take(1) if name == "APPEND" else self._marked()
                node = self._container(new=name in ("LIST", "FROZENSET"))
                node.items = node.items or []
                node.items.extend(items)
            case "POP":
                stack.pop()
            case "POP_MARK":
                self._marked()
            case "DUP":
                stack.append(stack[-1])
            case _:
                raise ValueError(name)

    def _container(self, new: bool) -> Any:
        if new:
            self.stack.append(PickleNode())
        return self.stack[-1]

    def _marked(self) -> list[Any]:
        return self._take(len(self.stack) - self._marks.pop())

    def _take(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        if start < 0 or count < 0:
            raise IndexError(count)
        taken = self.stack[start:]
        del self.stack[start:]
        return taken
