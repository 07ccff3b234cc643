"""fetch.py DIR SPEC...: install conda-forge packages into DIR, unless they are there already."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def fetch(prefix, specs):
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    prefix, specs = Path(sys.argv[1]), sys.argv[2:]
    stamp = prefix / "fetched"
    if not stamp.exists() or stamp.read_text() != " ".join(specs):
        asyncio.run(fetch(prefix, specs))
        stamp.write_text(" ".join(specs))
    # rattler's threads can crash the interpreter while it shuts down.
    os._exit(0)
