"""The layout for saves that no framework's layout recognises."""

import re
from pathlib import Path

from milepost.format.file_tree import Tree
from milepost.layouts.base import Layout, SaveInfo
from milepost.layouts.contents import saved_at
from milepost.layouts.flaws import broken_file
from milepost.layouts.names import find_step

SUFFIX = re.compile(r"\.(pth?(\.tar)?|ckpt|bin|safetensors|np[yz]|pkl|h5|msgpack)$")
PLAIN_FILE = re.compile(r"((model|state|weights)[-_.]?)?\d+")


class Numbered(Layout):
    """Numbered files or directories, such as `step-100.pt`. They have no marker, so only their contents are checked."""

    name = "numbered"
    has_final_marker, inspects_all_entries = False, True

    def step(self, path: Path, guessing: bool) -> int | None:
        stem = SUFFIX.sub("", path.name)
        if path.is_dir():
            match = find_step(stem, guessing)
        else:
            match = find_step(stem, guessing and not PLAIN_FILE.fullmatch(stem)) if stem != path.name else None
        return int(match[1]) if match else None

    def inspect(self, tree: Tree, clock_slack: float) -> SaveInfo:
        return SaveInfo(saved_at(tree), broken_file(tree) if tree.size else "it is empty")
