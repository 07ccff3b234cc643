"""Checks that several layouts share. Each returns a flaw (the reason why a save is not complete) or None."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from milepost.format.file_tree import Tree
from milepost.layouts import roles
from milepost.layouts.contents import files_in
from milepost.tensorfiles import dcp


def broken_file(tree: Tree) -> str | None:
    """Finds a file whose format shows it to be cut short, or DCP shards without their metadata."""
    for name, parsed in tree.parsed.items():
        if parsed.flaw:
            return f"{name}: {parsed.flaw}" if name else parsed.flaw
    for path in (PurePosixPath(name) for name in tree.files if name.endswith(dcp.SHARD_SUFFIX)):
        # Without collectives, each rank writes metadata of its own: __3_0.distcp has __3.metadata.
        markers = (dcp.METADATA, path.stem.rpartition("_")[0] + dcp.METADATA)
        if not any(str(path.with_name(marker)) in tree.files for marker in markers):
            return f"{path.with_name(dcp.METADATA)} has not been written"
    return None


def is_weights(tree: Tree, path: str) -> bool:
    """Whether a file holds weights: any file of tensors does, unless it is named as optimizer or trainer state."""
    is_tensors = bool(tree.parsed[path].extents) or roles.is_model_file(path)
    return is_tensors and not roles.is_state(path) and path != "training_args.bin"


class NameBasedFlaw(str):
    """A flaw that only says that a framework's usual file is missing. A modified framework may use another name."""


def overwritten(tree: Tree, marker: str, payload: Iterable[str], clock_slack: float) -> str | None:
    """Finds a `payload` file that is newer than the marker, as happens while a step is saved again in place."""
    return newer_than(tree, marker, tree.files[marker].mtime_ns, payload, clock_slack)


class TimeBasedFlaw(str):
    """A flaw that rests only on mtimes. The marker exists, and the save may just have been copied without its times."""


def newer_than(tree: Tree, marker: str, mtime_ns: int, payload: Iterable[str], clock_slack: float) -> str | None:
    for path in payload:
        if tree.files[path].mtime_ns > mtime_ns + int(clock_slack * 1e9):
            fix = f"if it was copied without its times and is whole, touch {marker}"
            return TimeBasedFlaw(f"{path or 'it'} is newer than {marker}; {fix}")
    return None


def overwritten_shards(tree: Tree, clock_slack: float) -> str | None:
    """Applies `overwritten` to each DCP directory in the tree, with `.metadata` as the marker."""
    for directory, _, name in (path.rpartition("/") for path in tree.files):
        prefix = f"{directory}/" if directory else ""
        if name == f"{dcp.METADATA}.tmp":
            return f"{prefix}{name} shows that a save has not finished"
        if name == dcp.METADATA:
            shards = (prefix + shard for shard in files_in(tree, directory) if shard.endswith(dcp.SHARD_SUFFIX))
            if flaw := overwritten(tree, prefix + name, shards, clock_slack):
                return flaw
    return None
