"""Rules for the shape of the code that no linter checks."""

import ast
import re
from collections import Counter

from support.rig import REPOSITORY

SOURCE = {
    path: ast.parse(path.read_text())
    for package in ("worker/milepost", "operator/milepost_operator")
    for path in (REPOSITORY / package).rglob("*.py")
}


def test_no_package_but_layouts_has_more_than_16_modules():
    sizes = Counter(path.parent for path in SOURCE)
    assert [package.name for package, size in sizes.items() if size > 16] == ["layouts"]


def test_no_two_classes_have_the_same_name():
    names = Counter(node.name for tree in SOURCE.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield node.attr


def names_reached_in(tree):
    """Imported names, attributes of anything but `self`, and the names that are given to `setattr` and its like."""
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield node.name
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self" and node.attr != "_replace":
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            yield from (str(one.value).rpartition(".")[2] for one in node.args if isinstance(one, ast.Constant))


def test_tests_use_no_private_name_of_the_source():
    private = {name for tree in SOURCE.values() for name in names_defined_in(tree) if re.match("_[^_]", name)}
    used = []
    for path in (REPOSITORY / "tests").rglob("*.py"):
        tree = ast.parse(path.read_text())
        used += [(path.name, name) for name in private & {*names_reached_in(tree)} - {*names_defined_in(tree)}]
    assert not used, used


def test_the_paths_that_the_guide_names_exist():
    paths = re.findall(r"`([a-z_/-]+\.(?:py|yaml))`", (REPOSITORY / "CONTRIBUTING.md").read_text())
    files = [str(path) for path in (*SOURCE, *REPOSITORY.glob("tests/**/*.*"), *REPOSITORY.glob("charts/**/*.*"))]
    assert paths and [path for path in paths if not any(file.endswith(f"/{path}") for file in files)] == []
