"""The layout of torch.distributed.checkpoint (DCP) and TorchTitan."""

from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import saved_at
from milepost.layouts.flaws import broken_file, overwritten_shards
from milepost.layouts.names import directory_step, find_step
from milepost.stores.files import names_in
from milepost.tensorfiles.dcp import METADATA, SHARD_SUFFIX

_EXPORT = "model.safetensors.index.json"


class Dcp(Layout):
    """Directories of shards, in which `.metadata` is renamed into place last."""

    name = "dcp"
    has_final_marker = False  # The trainer may add files of its own after `.metadata`.

    def step(self, path: Path, guessing: bool) -> int | None:
        match = directory_step(path.name, guessing)
        if match is None or not path.is_dir() or self.is_other_output(path):
            return None
        names = names_in(path)
        has_shards = METADATA in names or any(name.endswith(SHARD_SUFFIX) for name in names)
        return int(match[1]) if has_shards or (not guessing and find_step(path.name, guessing=True)) else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        if not any(path.endswith(METADATA) and entry.size for path, entry in tree.files.items()):
            return SaveInfo(saved_at(tree), f"{METADATA} has not been written")
        return SaveInfo(saved_at(tree, METADATA), overwritten_shards(tree, clock_slack) or broken_file(tree), True)

    def is_other_output(self, path: Path) -> bool:
        """Recognises the Hugging Face export that TorchTitan may write last, which is not an unfinished save."""
        names = names_in(path) if find_step(path.name, guessing=True) else set()
        return _EXPORT in names and not any(name.endswith((METADATA, SHARD_SUFFIX)) for name in names)
