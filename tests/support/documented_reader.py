"""Decodes a block, or an archive with deltas, as docs/format.md says, with none of Milepost's code."""

import io
import json
import struct
import zlib

import numpy as np
import zstandard

_INFLATE = {"zstd": zstandard.decompress, "deflate": lambda frame: zlib.decompress(frame, -15)}


def read_block(stored, algorithm, frame_bytes, previous):
    """`previous` is the original bytes of its base, or else of the block before."""
    stream = io.BytesIO(stored)

    def words(count):
        return struct.unpack(f"<{count}I", stream.read(4 * count))

    segments = [(length, word & 255, word >> 8) for length, word in [words(2) for _ in range(*words(1))]]
    planes = [
        [min(frame_bytes, size - at) for at in range(0, size, frame_bytes)]
        for segment in segments
        for size in _plane_sizes(*segment)
    ]
    frame_words = iter(words(sum(map(len, planes))))

    def frame(size):
        left_out, stored_size = divmod(next(frame_words), 1 << 19)
        cells = size // 64
        squeezed = size - 64 * left_out + (left_out < cells) * -(-cells // 8) + 2 if left_out else size
        data = stream.read(stored_size)
        data = data if stored_size == squeezed else _INFLATE[algorithm](data)
        return _expanded(data, size, left_out) if left_out else data

    decoded = iter([b"".join(map(frame, sizes)) for sizes in planes])
    return b"".join(
        next(decoded) if transform == 1 else _joined(*(next(decoded) for _ in range(3)), transform, columns, previous)
        for _, transform, columns in segments
    )


def _plane_sizes(length, transform, columns):
    count = length // (transform & 15)
    profile = 2 * (count // columns + columns) if columns else 0
    bitmap = -(-count // 32) * 4 if transform in (34, 36) else 0
    return [length] if transform == 1 else [length - 2 * count + profile + bitmap, count, count]


def _expanded(data, size, left_out):
    cells, tail = divmod(size, 64)
    stream, bitmap = io.BytesIO(data), data[64 * (cells - left_out) + tail : -2] or b"\xff" * cells
    whole = (data[-2:] * 32 if bitmap[n // 8] >> n % 8 & 1 else stream.read(64) for n in range(cells))
    return b"".join(whole) + stream.read(tail)


def _joined(low, rest, exponent, transform, columns, previous):
    count, width = len(rest), transform & 15
    if transform in (34, 36):
        return _with_differences(low, rest, exponent, width, previous)
    rotated = np.frombuffer(exponent, "u1").astype("<u2") << 8 | np.frombuffer(rest, "u1")
    top = rotated >> 1 | rotated << 15
    if columns:
        profile = np.frombuffer(low[2 * count :], "<u2")
        predicted = (profile[:-columns, None] + profile[-columns:]).ravel()
        top = (top >> 3 | top << 13) + predicted
        top = np.where(top == predicted, 0, np.where(top == 0, predicted, top))
    others = np.frombuffer(low[: count * (width - 2)], "u1").reshape(count, width - 2)
    data = np.hstack([others, top.view("u1").reshape(count, 2)]).tobytes()
    if transform == 20:
        return (
            np.frombuffer(data, "<u4") + (np.frombuffer(previous, "<u2", count).astype("<u4") << 16) - 0x18000
        ).tobytes()
    return data


def _with_differences(first, second, third, width, base):
    count = len(second)
    changed = np.unpackbits(np.frombuffer(first[count * (width - 2) :], "u1"), count=count, bitorder="little") > 0
    zigzag = np.zeros(count, np.int64)
    zigzag[changed] = (np.frombuffer(second, "u1") + 256 * np.frombuffer(third, "u1").astype(int))[: changed.sum()]
    if width == 4:
        zigzag = zigzag << 16 | np.frombuffer(first, "<u2", count)
    differences = np.where(zigzag % 2, -(zigzag + 1) // 2, zigzag // 2)
    return (np.frombuffer(base, f"<u{width}", count) + differences).astype(f"<u{width}").tobytes()


def read_archive(store, manifest_path):
    """The name of an archive with deltas, and the bytes of each of its files."""
    manifest, files = json.loads(manifest_path.read_bytes().splitlines()[0]), {}
    runs = [run for part in manifest["parts"] for run in part["runs"]]
    for part in manifest["parts"]:
        index = (store / "data" / manifest["checkpoint"]["id"] / part["key"] / "index").read_bytes()
        for (path, _, _, _, size, _), offset, data in _blocks_of(store, runs, part, zstandard.decompress(index[4:])):
            files.setdefault(path, bytearray(size))[offset : offset + len(data)] = data
    return manifest["checkpoint"]["name"], files


def _blocks_of(store, runs, part, body):
    start = 4 + int.from_bytes(body[:4], "little")
    description, tables = json.loads(body[4:start]), {}
    deltas = description["deltas"]
    for name, row in reversed({"packs": "<IIQIQ", "bases": "<IQ5I", "baseLinks": "<4I", "blockLinks": "<4I"}.items()):
        end = len(body) - deltas[name] * struct.calcsize(row)
        body, tables[name] = body[:end], [*struct.iter_unpack(row, body[end:])]
    links = {name: {row: link for row, *link in tables[name]} for name in ("baseLinks", "blockLinks")}

    def decode(origin, algorithm, frame_bytes, number, position, size, base):
        run = next(r for r in runs if r["origin"] == origin and 0 <= number - r["first"] < r["count"])
        pack = (store / "shared" / run["id"] / run["part"] / f"{origin}.{number}.pack").read_bytes()
        return read_block(pack[position : position + size], algorithm, frame_bytes, base)

    def base_of(table, row):
        if row not in links[table]:
            return None
        base, offset, _ = links[table][row]
        pack, position, _, size, *_ = tables["bases"][base]
        origin, number, *_ = tables["packs"][pack]
        return decode(*deltas["origins"][origin], number, position, size, base_of("baseLinks", base))[offset:]

    positions, data = {}, b""
    for row, (offset, entry, pack, length, size, crc, *_, kind) in enumerate(
        struct.iter_unpack("<Q6I2H", body[start:])
    ):
        if size:
            coding, position = (part["origin"], part["algorithm"], description["frameBytes"]), positions.get(pack, 0)
            data, positions[pack] = decode(*coding, pack, position, size, base_of("blockLinks", row)), position + size
        elif kind == 0:
            data = base_of("blockLinks", row)[:length]
        assert zlib.crc32(data) == crc
        yield description["entries"][entry], offset, data
