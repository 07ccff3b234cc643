"""Puts the saves of saves.py into a run, whole or in part, and asks which of them are held to be unfinished."""

import time

from support import saves


def save_into(directory, *writes):
    for batch in writes:
        time.sleep(0.01)  # so that each has a later mtime
        for path, content in batch:
            saves.write(directory, path, content)


def save(run, *writes):
    save_into(run.source, *writes)


def without(text, writes):
    return [(path, content) for path, content in writes if text not in path]


def waiting(run):
    return {entry["name"]: entry["reason"].removeprefix("not complete: ") for entry in run("plan")["waiting"]}
