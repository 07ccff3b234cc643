"""Reads a pickle as inert data. Nothing that it names is imported, looked up or called."""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from milepost.formats.base import NotUnderstood


class Global(NamedTuple):
    module: str
    name: str


@dataclass(eq=False, slots=True)
class Node:
    """A dict, a list, a set, or a call that was not made. Its keys are never hashed."""

    function: Any = None
    arguments: Any = ()
    state: Any = None
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)

    @property
    def called(self) -> str | None:
        return self.function.name if isinstance(self.function, Global) else None

    def attributes(self) -> dict[str, Any]:
        """An object's fields, whether its class keeps them in `__dict__` or in slots."""
        states = self.state if type(self.state) is tuple else (self.state,)
        return {key: value for s in states if isinstance(s, Node) for key, value in s.pairs if isinstance(key, str)}


@dataclass(eq=False, slots=True)
class Persistent:
    """A reference to something outside the pickle; in torch, a storage."""

    id: Any


class CutShort(NotUnderstood):
    """The data ends before the pickle does."""


class Walked(NamedTuple):
    root: Any
    persistent: list[Persistent]


_VALUES = frozenset(
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING BINBYTES "  # noqa: SIM905
    "SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 NONE".split()
)
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def walk(stream: io.BytesIO) -> Walked:
    """Follow one pickle, and leave the stream just after it."""
    machine = _Machine()
    stack, memo = machine.stack, dict[Any, Any]()
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            name = opcode.name
            if name in _VALUES:
                stack.append(argument)
            elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name in ("BINGET", "LONG_BINGET", "GET"):
                stack.append(memo[argument])
            elif name not in ("PROTO", "FRAME", "STOP"):
                machine.step(name, argument)
        return Walked(stack.pop(), machine.persistent)
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise (NotUnderstood if stream.read(1) else CutShort) from error


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.persistent: list[Persistent] = []
        self._marks: list[int] = []

    def step(self, name: str, argument: Any) -> None:
        stack = self.stack
        match name:
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE":
                stack.append(tuple(self._marked()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(_TUPLES[name])))
            case "REDUCE" | "NEWOBJ":
                stack.append(Node(*self._take(2)))
            case "NEWOBJ_EX":
                stack.append(Node(*self._take(3)[:2]))
            case "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_SET":
                stack.append(Node())
            case "BINPERSID":
                self.persistent.append(Persistent(stack.pop()))
                stack.append(self.persistent[-1])
            case "GLOBAL":
                stack.append(Global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                if not all(isinstance(part, str) for part in stack[-2:]):
                    raise TypeError(name)
                stack.append(Global(*self._take(2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "SETITEM" | "SETITEMS" | "DICT":
                flat = self._take(2) if name == "SETITEM" else self._marked()
                self._container(new=name == "DICT").pairs.extend(zip(flat[::2], flat[1::2], strict=True))
            case "APPEND" | "APPENDS" | "ADDITEMS" | "LIST" | "FROZENSET":
                items = self._take(1) if name == "APPEND" else self._marked()
                self._container(new=name in ("LIST", "FROZENSET")).items.extend(items)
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
            self.stack.append(Node())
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
