"""Names that are found as string constants, anywhere in the source.

A name counts for as long as any code has it. Comments, docstrings and messages that only mention it do not count.
"""

import ast
import re
from functools import cache

# Words in the operator that only look like its reasons: Kubernetes' and HTTP's own, and words for people. The
# reasons of errors are here too, because the operator passes them on and the category `error` pins them.
_NOT_REASONS = """
AdmissionReview Always Authorization Background Checkpoint CheckpointPolicy CheckpointRestore Complete Conflict
Connection ContainerCreating Corrupt Deployment DisruptionTarget Event Exists FailureTarget FallbackToLogsOnError
False IfNotPresent In Indexed Internal Invalid Job Never NoSchedule Normal NotFound OnFailure OnRootMismatch Pending
PersistentVolumeClaim Pod PodInitializing PodScheduled Problem ReadOnlyMany ReadWriteMany ReadWriteOnce
ReadWriteOncePod ReplicaFailure Role RoleBinding RollingUpdate RuntimeDefault ServiceAccount Succeeded
SuccessCriteriaMet True Unsupported Waiting Warning
"""
# These have the form of a label, and are the API's version and a finalizer that is never set.
_NOT_KEYS = {"milepost.dev/v1alpha1", "milepost.dev/unused"}


def labels_and_annotations(tree):
    keys = _matching(tree, r"(milepost\.dev|app\.kubernetes\.io)/[\w.-]+", _all_nodes(tree))
    return (f"{key}: is a label or annotation" for key in keys - _NOT_KEYS)


def variables(tree):
    return (f"{name}: is read or set" for name in _matching(tree, r"MILEPOST_[A-Z0-9_]+", _all_nodes(tree)))


def reasons(tree):
    nodes = _nodes(tree, "milepost_operator")
    # A comparison, a subscript or an annotation only looks at a reason, which must be given somewhere else. So does
    # the module that writes the CRDs, where columns are named after conditions.
    lookers = [node for node in nodes if isinstance(node, ast.Compare) or _writes_columns(node)]
    lookers += [node.slice for node in nodes if isinstance(node, ast.Subscript)]
    lookers += filter(None, (getattr(node, field, None) for node in nodes for field in ("annotation", "returns")))
    giving = set(nodes) - {node for looker in lookers for node in ast.walk(looker)}
    words = _matching(tree, r"(OOM)?([A-Z][a-z]+)+", giving) - set(_NOT_REASONS.split())
    return (f"{word}: is a condition's type, or a reason in a status or event" for word in words)


def _writes_columns(node):
    texts = (getattr(found, "value", None) for found in ast.walk(node))
    return isinstance(node, ast.Module) and "additionalPrinterColumns" in texts


def loggers(tree):
    for call in (node for node in _all_nodes(tree) if isinstance(node, ast.Call)):
        if call.args and ast.unparse(call.func).endswith("getLogger"):
            name = _text(call.args[0], _named_texts(tree))
            if name and name.startswith("milepost."):
                yield f"{name}: exists"


def _matching(tree, pattern, nodes):
    named = _named_texts(tree)
    texts = {_text(node, named) for node in nodes if isinstance(node, ast.Constant | ast.JoinedStr)}
    return {text for text in texts if text and re.fullmatch(pattern, text)}


def _all_nodes(tree):
    return (node for package in tree.packages for node in _nodes(tree, package))


@cache
def _nodes(tree, package):
    return [node for path in tree.sources(package) for node in ast.walk(ast.parse(path.read_text()))]


@cache
def _named_texts(tree):
    """The strings that modules assign to a name, such as GROUP, from which other strings are put together."""
    named = {}
    for module in (node for node in _all_nodes(tree) if isinstance(node, ast.Module)):
        for node in (node for node in module.body if isinstance(node, ast.Assign | ast.AnnAssign)):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            if isinstance(target, ast.Name) and isinstance(node.value, ast.Constant | ast.JoinedStr):
                named[target.id] = node.value
    return named


def _text(node, named):
    """The string that an expression gives, or None if that cannot be told without running it."""
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Name(id=name) | ast.Attribute(attr=name) if name in named:
            return _text(named[name], named | {name: None})  # Two modules may use one name, one in terms of the other.
        case ast.FormattedValue(value=value):
            return _text(value, named)
        case ast.JoinedStr(values=values):
            parts = [_text(value, named) for value in values]
            return None if None in parts else "".join(parts)
    return None
