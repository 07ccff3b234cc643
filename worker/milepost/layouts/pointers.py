"""Finds pointers: links and small files that name a checkpoint, such as `latest` or `checkpoint_tracker.json`."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from milepost.format.checkpoint import PointerKind
from milepost.layouts import roles
from milepost.layouts.listing import SourceEntry
from milepost.layouts.names import find_step, pattern_of, ranks_in
from milepost.stores.files import READ_PLAIN_FILE, if_there, opened

MAX_POINTER_BYTES = 64 << 10
_OTHER_NAMES = re.compile(r"checkpoint|current|newest|.*(checkpoint|ckpt).*tracker.*", re.IGNORECASE)
# A value in JSON, YAML or protobuf text, with the key before it. Of a path, only the last part is the value.
_VALUE = re.compile(
    r"""(?:(?P<key>\w+)["']?\s*[:=]\s+["']?|(?P<quoted>\w+)":"?)?(?:[^\s"',]*/)?(?P<word>[^\s"',/\[\]{}]+)"""
)
_COUNTS_STEPS = re.compile(r"step|iter|epoch|checkpoint$", re.IGNORECASE)


class SaveEntries(NamedTuple):
    """The entries of the source that make up one checkpoint, whether or not it is finished."""

    step: int
    paths: tuple[str, ...]
    """The first path gives the checkpoint its name."""
    flaw: str | None = None
    """Why the save is not complete, if the names of its entries already show that."""
    leftovers: tuple[str, ...] = ()
    """Temporary files of the save, which are moved aside with it."""
    has_first_entry: bool = True


@dataclass(frozen=True)
class Pointers:
    """The pointers in a source, and the checkpoints that they name."""

    targets: dict[str, str] = field(default_factory=dict)
    """A pointer's path, by the name of each checkpoint that has one."""
    to_latest: dict[str, PointerKind] = field(default_factory=dict)
    """The pointers to the latest checkpoint that hold nothing but its name or step. A manifest records these."""
    latest: dict[str, str] = field(default_factory=dict)
    """The checkpoint that each latest-pointer names, by the pointer's path."""
    dangling: list[str] = field(default_factory=list)
    """The latest-pointers that name a checkpoint which does not exist."""
    blank: list[str] = field(default_factory=list)
    """The latest-pointers that are empty, because the trainer was killed while it rewrote them."""
    named: dict[str, list[str]] = field(default_factory=dict)
    """The checkpoints that each other link or list names, by its path, such as `best`."""


def is_pointer_name(name: str) -> bool:
    """Whether a link or a small file of this name points at the latest checkpoint."""
    is_for_others = roles.BEST_OR_FINAL.search(name) or roles.BOOKMARK.search(name)
    return bool(roles.LAST.search(name) or _OTHER_NAMES.fullmatch(name)) and not is_for_others


def read_pointer(path: Path) -> str | None:
    """Returns the start of a plain file, or None for anything else, such as a pipe or a link out of the directory."""
    real = Path(os.path.realpath(path))
    if real.parent != Path(os.path.realpath(path.parent)) or not real.is_file():
        return None
    with opened(real, READ_PLAIN_FILE) as descriptor:
        return os.fsdecode(os.read(descriptor, MAX_POINTER_BYTES))


def text_of(entry: SourceEntry) -> str | None:
    """Returns a link's target, or the text of a small file that is named like a pointer. Otherwise returns None."""
    with if_there(f"read {entry.location}"):
        if entry.kind == "link":
            return os.readlink(entry.location)
        words = (roles.LAST, roles.CHECKPOINT, roles.BEST_OR_FINAL)
        is_named = is_pointer_name(entry.name) or any(word.search(entry.name) for word in words)
        if entry.kind == "file" and is_named and entry.usage.size <= MAX_POINTER_BYTES:
            text = read_pointer(entry.location)
            is_binary = text is None or "\0" in text or (roles.may_hold_tensors(entry.name) and not text.strip())
            return None if is_binary else text
    return None


def words_in(text: str) -> Iterator[tuple[int, str]]:
    """Yields the offset and text of each word that may be a checkpoint's name or step, the likeliest first."""
    line = text.strip().rstrip("/")
    if "\n" not in line and not line.startswith("{") and (last := line.rpartition("/")[2]):
        yield text.rindex(last), last
    values = [(match["key"] or match["quoted"] or "", match) for match in _VALUE.finditer(text)]
    for key, match in sorted(values, key=lambda value: (not roles.LAST.search(value[0]), "best" in value[0])):
        if not match["word"].isdecimal() or _COUNTS_STEPS.search(key):
            yield match.start("word"), match["word"]


def retargeted(text: str, paths: Sequence[str], step: int) -> str | None:
    """Rewrites a pointer's text to name the checkpoint with these paths. Returns None if it names no checkpoint."""
    names = list(_names_of(paths))
    for start, word in (*words_in(text), *_directories_in(text)):
        kind = pattern_of(word.replace("final", "0")), ranks_in(word)  # as in model_final.pth beside model_0004999.pth
        alike = (name for name in names if (pattern_of(name), ranks_in(name)) == kind)
        number = str(step).zfill(len(word) * word.startswith("0")) if word.isdecimal() else None
        if name := next(alike, number):
            return text[:start] + name + text[start + len(word) :]
    return None


def find_pointers(others: Iterable[SourceEntry], saves: Mapping[str, SaveEntries], listed: Collection[str]) -> Pointers:
    """Finds the pointers among `others`, the entries outside checkpoints. `listed` has the source's top-level names."""
    found = Pointers()
    by_word = {str(save.step): name for name, save in saves.items()}
    by_word |= {word: name for name, save in saves.items() for word in _names_of(save.paths)}
    for entry in others:
        if (text := text_of(entry)) is None:
            continue
        words = [word for _, word in (*words_in(text), *_directories_in(text))]
        known = (by_word.get(word) or (word.isdecimal() and by_word.get(word.lstrip("0"))) for word in words)
        names = [name for name in dict.fromkeys(known) if name]
        if not is_pointer_name(entry.name):
            found.named.update({entry.path: names} if names else {})
            found.targets.update(dict.fromkeys(names, entry.path))
        elif names:
            found.targets[names[0]], found.latest[entry.path] = entry.path, names[0]
            if not entry.parent and (kind := _simple_kind(entry, text, names[0], saves[names[0]])):
                found.to_latest[entry.name] = kind
        elif not text.strip():
            found.blank.append(entry.path)
        elif _is_dangling(entry, text.strip(), listed):
            found.dangling.append(entry.path)
    return found


def _names_of(paths: Sequence[str]) -> Iterator[str]:
    """Yields the names of the entries with and without their suffixes, which TensorFlow's pointer leaves out."""
    names = [path.rpartition("/")[2] for path in paths]
    return iter(dict.fromkeys([*names, *map(roles.stem_of, names)]))


def _directories_in(text: str) -> Iterator[tuple[int, str]]:
    """Yields the last two directories of a path, for a pointer that names a file inside its checkpoint."""
    parts = [] if "\n" in text.strip() else list(re.finditer(r"([^/\"']+)/", text))
    return ((part.start(), part[1]) for part in reversed(parts[-2:]) if not part[1].isdecimal() or len(parts) == 1)


def _simple_kind(entry: SourceEntry, text: str, name: str, save: SaveEntries) -> PointerKind | None:
    if save.paths[0] != name:
        return None
    if entry.kind == "link":
        return "link" if PurePosixPath(text).name == name else None
    return "name" if text.strip() == name else "step" if text.strip() == str(save.step) else None


def _is_dangling(entry: SourceEntry, text: str, listed: Collection[str]) -> bool:
    """Whether a pointer names a save that is gone, or that appeared after the listing. Neither makes it a run file."""
    if entry.kind == "link" and "/" in text:
        text = "" if os.path.exists(entry.location) else PurePosixPath(text).name
    if not text or re.search(r"[\s/{]", text):
        return False
    if os.path.lexists(entry.location.parent / text) and (entry.parent or text in listed):
        return False
    return text.isdigit() or bool(find_step(text, guessing=True))
