"""Reads the plain values that a trainer keeps beside its tensors in a torch.save zip, such as its step."""

import io
import stat
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any

from milepost.stores.files import READ_PLAIN_FILE, opened
from milepost.tensorfiles.base import BeyondLimit, NotUnderstood, NotWhole, Window
from milepost.tensorfiles.pickles import Global, Persistent, PickleNode, walk
from milepost.tensorfiles.torch_save import zip_members
from milepost.tensorfiles.zips import ZIP_MAGIC, payload_offset

_MAX_DEPTH = 4
MAX_VALUES = 100_000  # for each key, since the results stay in a cache
_NUMBERS = {"FloatStorage": "<f", "DoubleStorage": "<d", "HalfStorage": "<e", "LongStorage": "<q", "IntStorage": "<i"}


def read_values(path: Path, *keys: str) -> dict[str, Any]:
    """The saved dict's values for these keys. Empty if the file is missing, cut short or of another format.

    Objects become dicts, one-element tensors become numbers, and lists and other tensors become None. Raises OSError.
    """
    try:
        status = path.lstat()
        version = status.st_ino, status.st_size, status.st_ctime_ns
        return _read(path, keys, version) if stat.S_ISREG(status.st_mode) else {}
    except (FileNotFoundError, NotADirectoryError):
        return {}


@lru_cache(maxsize=4096)
def _read(path: Path, keys: tuple[str, ...], version: tuple[int, int, int]) -> dict[str, Any]:
    with opened(path, READ_PLAIN_FILE) as descriptor:
        window = Window(descriptor, 0, version[1])
        try:
            saved = _ValueReader(window)
            root = walk(io.BytesIO(saved.read("data.pkl")), window.budget).root
            pairs = root.pairs if isinstance(root, PickleNode) else []
            wanted = {key: value for key, value in pairs if isinstance(key, str) and key in keys}
            return {key: saved.bounded(value) for key, value in wanted.items()}
        except (NotWhole, NotUnderstood):
            return {}


class _ValueReader:
    def __init__(self, window: Window) -> None:
        if window.read_at(0, len(ZIP_MAGIC)) != ZIP_MAGIC:
            raise NotUnderstood
        self._window, self._members = window, zip_members(window)
        self._seen: dict[tuple[int, int], Any] = {}
        self._count = 0

    def read(self, name: str, offset: int = 0, count: int | None = None) -> bytes:
        if not (member := self._members.get(name)):
            return b""
        payload = self._window.within(payload_offset(self._window, member), member.file_size)
        return payload.read_at(offset, payload.size if count is None else count)

    def bounded(self, value: Any) -> Any:
        """The plain value, or None if it is too large. So a callback that holds a model does not hide the step."""
        self._count = 0
        try:
            return self._plain(value, _MAX_DEPTH)
        except BeyondLimit:
            return None

    def _plain(self, value: Any, depth: int) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise BeyondLimit
        if not isinstance(value, PickleNode):
            return value if isinstance(value, str | int | float) else None
        if value.called == "_rebuild_tensor_v2":
            return self._number(value.arguments)
        # A pickle can refer to one node any number of times.
        if depth and (id(value), depth) not in self._seen:
            budget = self._window.budget
            budget.spend(len(value.pairs))
            fields = {key: item for key, item in value.pairs if isinstance(key, str)} or value.attributes(budget)
            self._seen[id(value), depth] = {key: self._plain(item, depth - 1) for key, item in fields.items()} or None
        return self._seen.get((id(value), depth))

    def _number(self, arguments: Any) -> float | int | None:
        match arguments:
            case (Persistent(id=(_, Global(name=kind), str(key), *_)), int(offset), () | (1,), *_):
                # A bfloat16 is the upper half of a float32.
                code, padding = ("<f", b"\0\0") if kind == "BFloat16Storage" else (_NUMBERS.get(kind, ""), b"")
                width = struct.calcsize(code) - len(padding)
                if width and len(data := self.read(f"data/{key}", offset * width, width)) == width:
                    number: float | int = struct.unpack(code, padding + data)[0]
                    return number
        return None
