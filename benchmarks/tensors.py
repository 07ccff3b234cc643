"""Finds the tensors in a state's files, and rearranges them into safetensors files, without loading them."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from milepost.tensorfiles import parse_files
from milepost.tensorfiles.safetensors import framed

# The name that safetensors gives each, and its size.
_TYPES = {"bfloat16": ("BF16", 2), "float32": ("F32", 4)}


class Tensor(NamedTuple):
    """A tensor, and where it lies in its file."""

    name: str
    dtype: str
    file: Path
    offset: int
    length: int
    shape: tuple[int, ...] | None = None

    def read(self) -> bytearray:
        data = bytearray(self.length)
        with self.file.open("rb") as file:
            file.seek(self.offset)
            file.readinto(data)
        return data

    def first_rows(self, share: float) -> "Tensor":
        assert self.shape
        rows = max(1, int(self.shape[0] * share))
        return self._replace(length=self.length // self.shape[0] * rows, shape=(rows, *self.shape[1:]))

    def pieces(self, size: int) -> Iterator["Tensor"]:
        for start in range(0, self.length, size):
            yield Tensor(
                f"{self.name}.{start}", self.dtype, self.file, self.offset + start, min(size, self.length - start)
            )


def files_in(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def tensors_in(path: Path) -> list[Tensor]:
    """Lists the tensors of a file. In a torch.save file these are the storages, which several tensors can share."""
    root = path if path.is_dir() else path.parent
    sizes = {str(file.relative_to(root)): file.stat().st_size for file in files_in(path)}
    return [
        Tensor(extent.name or "", extent.dtype, root / file, extent.offset, extent.length, extent.shape)
        for file, parsed in parse_files(root, sizes).items()
        for extent in parsed.extents
    ]


def write_files(files: dict[Path, list[Tensor]]) -> None:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(_write, files, files.values()))


def _write(path: Path, tensors: Iterable[Tensor]) -> None:
    ordered, header, offset = sorted(tensors, key=lambda tensor: -_TYPES[tensor.dtype][1]), {}, 0
    for tensor in ordered:
        dtype, width = _TYPES[tensor.dtype]
        shape = tensor.shape or [tensor.length // width]
        header[tensor.name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + tensor.length]}
        offset += tensor.length
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as out:
        out.write(framed(header))
        for tensor in ordered:
            with tensor.file.open("rb") as source:
                sent = 0
                while sent < tensor.length:
                    sent += os.sendfile(out.fileno(), source.fileno(), tensor.offset + sent, tensor.length - sent)
