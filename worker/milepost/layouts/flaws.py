"""The reasons why a checkpoint is not complete that several frameworks share."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from milepost.format.file_tree import Tree
from milepost.layouts import roles
from milepost.layouts.reading import files_in
from milepost.tensorfiles import dcp


def broken_file(tree: Tree) -> str | None:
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
    """Any file of tensors is, whatever its name, unless that name is the optimizer's or the trainer's state's."""
    is_tensors = bool(tree.parsed[path].extents) or roles.is_model_file(path)
    return is_tensors and not roles.is_state(path) and path != "training_args.bin"


class NameBasedFlaw(str):
    """A reason that rests on a framework's usual file names alone, which a fork or a script may not use."""


def overwritten(tree: Tree, marker: str, payload: Iterable[str], clock_slack: float) -> str | None:
    """A step that is saved again is written in place, under the old marker."""
    return newer_than(tree, marker, tree.files[marker].mtime_ns, payload, clock_slack)


class TimeBasedFlaw(str):
    """A reason that rests on times alone: the marker is there, and a copy may only have lost the files' order."""


def newer_than(tree: Tree, marker: str, mtime_ns: int, payload: Iterable[str], clock_slack: float) -> str | None:
    for path in payload:
        if tree.files[path].mtime_ns > mtime_ns + int(clock_slack * 1e9):
            fix = f"if it was copied without its times and is whole, touch {marker}"
            return TimeBasedFlaw(f"{path or 'it'} is newer than {marker}; {fix}")
    return None


def overwritten_shards(tree: Tree, clock_slack: float) -> str | None:
    """For each DCP directory in it, however deep."""
    for directory, _, name in (path.rpartition("/") for path in tree.files):
        prefix = f"{directory}/" if directory else ""
        if name == f"{dcp.METADATA}.tmp":
            return f"{prefix}{name} shows that a save has not finished"
        if name == dcp.METADATA:
            shards = (prefix + shard for shard in files_in(tree, directory) if shard.endswith(dcp.SHARD_SUFFIX))
            if flaw := overwritten(tree, prefix + name, shards, clock_slack):
                return flaw
    return None
