"""The commands, options and arguments of `milepost` and `kubectl milepost`, as click declares them."""

from unittest import mock

import click

from surface.facts import CHOICE, literal

PROGRAMS = ("milepost", "kubectl-milepost")


def root_command(tree, program):
    """The click group that the program's entry point runs. The group is caught on its way in, and does not run."""
    with mock.patch.object(click.Command, "main", autospec=True) as main, mock.patch("signal.signal"):
        tree.entry_point(program)()
    return main.call_args.args[0]


def commands(tree):
    for program in PROGRAMS:
        yield from _command(program, root_command(tree, program), None)


def _command(subject, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    yield f"{subject}: exists"
    parameters = [parameter.to_info_dict() for parameter in command.get_params(context)]
    # An argument is known by its position. Its name is not something that a caller types.
    for position, argument in enumerate((p for p in parameters if p["param_type_name"] == "argument"), 1):
        yield from _parameter(subject, f"argument {position}", argument)
    for option in (p for p in parameters if p["param_type_name"] == "option" and not p["hidden"]):
        # The flags of one option, such as -f and --file, are each pinned in full, so that neither can change meaning.
        for flag in option["opts"]:
            yield from _parameter(subject, flag, option)
            yield from (f"{subject} {flag}: is the same as {other}" for other in option["opts"] if other != flag)
            yield from (f"{subject} {flag}: is turned off by {other}" for other in option["secondary_opts"])
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if not (child := command.get_command(context, name)).hidden:
                yield from _command(f"{subject} {name}", child, context)
    elif not context.allow_interspersed_args:
        yield f"{subject}: takes what follows its first argument as it is"


def _parameter(command, name, info):
    subject, kind = f"{command} {name}", info["type"]
    if info.get("is_flag"):
        yield f"{subject}: is a flag"
    else:
        # Choices and paths are text too, and a range is its plain type with bounds.
        number = next((word for word in ("integer", "float") if word in kind["name"]), None)
        yield f"{subject}: takes {number or 'text'}"
    if info["multiple"] or info["nargs"] == -1:
        yield f"{subject}: can be repeated"
    if info["required"]:
        # One demand for the option, under its first long flag, so that a new short flag is not a new demand.
        yield f"{command}: requires {next((flag for flag in info['opts'] if flag.startswith('--')), name)}"
    elif info.get("is_flag"):
        yield f"{subject}: defaults to {literal(bool(info['default']))}"
    else:
        yield f"{subject}: defaults to {literal(info['default'])}"
    if "choices" in kind:
        yield f"{subject}: {CHOICE}"
        yield from (f"{subject}: accepts {literal(choice)}" for choice in kind["choices"])
    for key, sign in (("min", ">="), ("max", "<=")):
        if kind.get(key) is not None:
            yield f"{subject}: requires value {sign} {kind[key]}"
