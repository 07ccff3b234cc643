"""Reads and rearranges the state's safetensors files without loading them."""

import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

_WIDTHS = {"BF16": 2, "F32": 4}


class Tensor(NamedTuple):
    name: str
    dtype: str
    file: Path
    offset: int
    length: int

    def read(self) -> bytearray:
        data = bytearray(self.length)
        with self.file.open("rb") as file:
            file.seek(self.offset)
            file.readinto(data)
        return data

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
    tensors = []
    for file in files_in(path):
        with file.open("rb") as opened:
            start = 8 + int.from_bytes(opened.read(8), "little")
            header = json.loads(opened.read(start - 8))
        for name, entry in header.items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                tensors.append(Tensor(name, entry["dtype"], file, start + begin, end - begin))
    return tensors


def write_files(files: dict[Path, list[Tensor]]) -> None:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(_write, files, files.values()))


def _write(path: Path, tensors: Iterable[Tensor]) -> None:
    ordered, header, offset = sorted(tensors, key=lambda tensor: -_WIDTHS[tensor.dtype]), {}, 0
    for tensor in ordered:
        shape = [tensor.length // _WIDTHS[tensor.dtype]]
        header[tensor.name] = {"dtype": tensor.dtype, "shape": shape, "data_offsets": [offset, offset + tensor.length]}
        offset += tensor.length
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb", buffering=0) as out:
        out.write(len(text).to_bytes(8, "little") + text)
        for tensor in ordered:
            with tensor.file.open("rb") as source:
                sent = 0
                while sent < tensor.length:
                    sent += os.sendfile(out.fileno(), source.fileno(), tensor.offset + sent, tensor.length - sent)
