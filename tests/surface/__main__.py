"""Compares a source tree's public surface with released.txt, or records it there. README.md has the commands."""

import argparse
import gc
import os
import sys
import tempfile
from pathlib import Path

from surface import constants, facts, library, manifests, options, outputs
from surface.tree import Tree

RELEASED = Path(__file__).with_name("released.txt")
# Those that fork come first, while this process has no threads and has not imported torch.
COLLECTORS = {
    "command": options.commands,
    "output": outputs.outputs,
    "error": library.errors,
    "metric": library.metrics,
    "python": library.signatures,
    "package": manifests.package,
    "resource": manifests.resources,
    "value": manifests.values,
    "alert": manifests.alerts,
    "rendered": manifests.rendered,
    "key": constants.labels_and_annotations,
    "variable": constants.variables,
    "reason": constants.reasons,
    "logger": constants.loggers,
}


def isolate(scratch):
    """Leaves no setting of the caller's that could change a result, and no way to reach a cloud."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "MILEPOST_"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="unused",
        AWS_SECRET_ACCESS_KEY="unused",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        KUBECONFIG=os.devnull,
        CUDA_VISIBLE_DEVICES="",
        HF_HUB_OFFLINE="1",
        OPENBLAS_NUM_THREADS="1",
    )
    os.chdir(scratch)


def main():
    parser = argparse.ArgumentParser(prog="python -m surface", description=__doc__)
    parser.add_argument("tree", nargs="?", type=Path, default=Path(__file__).parents[2], help="default: this one")
    parser.add_argument("--record", action="store_true", help="write its facts to released.txt, unless it breaks any")
    parser.add_argument("--only", action="append", choices=COLLECTORS, help="take only this category")
    parser.add_argument("--skip", action="append", choices=COLLECTORS, default=[], help="leave this category out")
    arguments = parser.parse_args()
    categories = [name for name in COLLECTORS if name in (arguments.only or COLLECTORS) and name not in arguments.skip]

    gc.disable()  # Nearly all that this process makes is imported modules and syntax trees, which stay to its end.
    tree = Tree(arguments.tree.resolve())
    with tempfile.TemporaryDirectory(prefix="milepost-surface-") as scratch:
        isolate(scratch)
        current = {f"{name} {fact}" for name in categories for fact in COLLECTORS[name](tree)}

    gc.freeze()
    released = set(RELEASED.read_text().splitlines())
    unchecked = {fact for fact in released if facts.category_of(fact) in COLLECTORS.keys() - categories}
    if breaches := facts.breaches(released - unchecked, current):
        sys.exit("\n".join(["This tree breaks what was released (see tests/surface/README.md):", *breaches]))
    if arguments.record:
        RELEASED.write_text("".join(f"{fact}\n" for fact in sorted(current | unchecked)))
    print(f"{len(released - unchecked)} released facts hold, and {len(current - released)} are new.")


if __name__ == "__main__":
    main()
