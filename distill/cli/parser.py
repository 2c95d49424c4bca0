"""Parse the command line into a command, its positional arguments and its options."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from clip_distill.cli.commands import COMMANDS
from clip_distill.cli.declaration import Command
from clip_distill.errors import ClipDistillError

_PROGRAM = "clip-distill"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ClipDistillError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def reject_argument(self, argument: str) -> NoReturn:
        """Raise the error for an unrecognized `argument`, with the options that it probably means."""
        from clip_distill.recipes.suggestions import normalize_key, suggest_keys

        if not argument.startswith("--"):
            self.error(f"unexpected argument {argument!r}; quote a text that contains spaces")
        unknown_option = argument.partition("=")[0]
        options_by_key = {normalize_key(name[2:]): name for name in self._option_string_actions if name[:2] == "--"}
        keys = suggest_keys(normalize_key(unknown_option[2:]), options_by_key)
        if not keys:
            self.error(f"unknown option {unknown_option}")
        suggestions = " or ".join(options_by_key[key] for key in keys)
        raise ClipDistillError(f"Unknown option {unknown_option}. Did you mean {suggestions}?")


class _VersionAction(argparse.Action):
    """Unlike argparse's own version action, it imports `importlib.metadata` only when the option is used."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import version

        print(_PROGRAM, version(_PROGRAM))
        parser.exit()


def parse_arguments(arguments: Sequence[str]) -> tuple[Command, list[Any], dict[str, Any]]:
    """Return the selected command, its positional values in order, and the options that `arguments` set."""
    parser = _Parser(
        prog=_PROGRAM,
        description="Distill a large CLIP model into a small, fast one.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=command.summary,
            usage=f"%(prog)s {command.usage}",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        if name not in arguments[:1]:
            continue
        for argument, spec in command.arguments.items():
            subparser.add_argument(argument, **spec)
        if command.shown_keys:  # building the pydantic schema would be a fifth of the run time of `search`
            from clip_distill.cli.options import add_recipe_options

            add_recipe_options(subparser, command)

    namespace, unrecognized = parser.parse_known_args(arguments)
    options = vars(namespace)
    name = options.pop("command")
    if unrecognized:
        subparsers.choices[name].reject_argument(unrecognized[0])
    command = COMMANDS[name]
    return command, [options.pop(key) for key in command.arguments if key.isupper() and key in options], options
