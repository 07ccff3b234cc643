"""Facts about the public surface, and the rule for which changes to them break a user.

A fact is one line, `CATEGORY SUBJECT: STATEMENT`. Most facts are promises, such as `command milepost list: exists`:
they may be added and may not go. A statement that begins with `requires` or `may be` is a demand on the user, and the
rule is the reverse: it may go, and may not be added to a subject that has been released.
"""

import json
import re
from collections import defaultdict

CHOICE = "requires one of its choices"
_BOUND = re.compile(r"requires (\w+) (<=|>=) (\S+)")


def literal(value):
    return json.dumps(value, sort_keys=True)


def category_of(fact):
    return fact.partition(" ")[0]


def breaches(released, current):
    """A line for each promise that has gone, and for each new demand."""
    before, now = _by_subject(released), _by_subject(current)
    found = []
    for subject, statements in before.items():
        for statement in statements - now.get(subject, set()):
            if not _is_demand(statement) and not _is_implied(statement, now.get(subject)):
                found.append(f"gone: {subject}: {statement}")
        for statement in now.get(subject, set()) - statements:
            if _is_demand(statement) and not _is_looser(statement, statements):
                names = re.findall(r"has\(self\.([\w.]+)\)", statement)
                # A validation rule that asks for the presence of a new field is taken to be about that field.
                if all(f"{subject}.{name}" in before for name in names):
                    found.append(f"new demand: {subject}: {statement}")
    return sorted(found)


def _by_subject(facts):
    statements = defaultdict(set)
    for fact in facts:
        subject, _, statement = fact.partition(": ")
        statements[subject].add(statement)
    return dict(statements)


def _is_demand(statement):
    return statement.startswith(("requires ", "may be "))


def _is_implied(promise, statements):
    """Whether a promise still holds without its own line, as a choice does once any value is accepted."""
    if not statements:
        return False
    return promise == "is present" or (promise.startswith("accepts ") and CHOICE not in statements)


def _is_looser(statement, released):
    """Whether it is a bound that admits all that a released bound did, as `value <= 20` does for `value <= 10`."""
    new = _BOUND.fullmatch(statement)
    for old in filter(None, map(_BOUND.fullmatch, released)) if new else ():
        if old.group(1, 2) == new.group(1, 2):
            return float(new[3]) >= float(old[3]) if new[2] == "<=" else float(new[3]) <= float(old[3])
    return False
