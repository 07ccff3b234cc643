"""The log of deletions that are no plan's action. The command line prints it, and a trainer can through `logging`."""

import logging

LOG = logging.getLogger("milepost.deletions")


def log_deletion(what: str, where: object, reason: str) -> None:
    LOG.info("delete %s from %s: %s", what, where, reason)
