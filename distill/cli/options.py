"""Add the recipe's keys to a command's parser as options."""

import argparse
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from clip_distill.cli.declaration import Command
from clip_distill.config.data import ReadingConfig
from clip_distill.recipes.schema import Recipe, flatten_settings, iterate_fields, make_recipe
from clip_distill.students.presets import STUDENT_PRESETS

_TOP_LEVEL_GROUPS = {
    "data": ("data", "val", "texts", "image_vectors", *ReadingConfig.model_fields),
    "models": ("teacher", "student", "image_model", "text_model", "pretrained", "architecture", "init", "max_tokens"),
    "training budget": ("minutes", "epochs", "steps", "teacher_share"),
    "resources": ("device", "threads", "cache"),
    "release gate": ("min_kept", "deploy"),
}
"""The help's groups for keys outside any section. A key that is not listed appears under "options"."""
_METAVARS_BY_TYPE = {dict: "NAME=X,...", bool: "true|false", Path: "PATH", int: "N", float: "X"}


def _parse_mapping(text: str) -> Any:
    try:
        return yaml.safe_load("{" + text.strip("{}").replace("=", ": ") + "}")
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"expected the form name=1,other=2, got {text!r}") from error


def _iterate_nested_types(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _iterate_nested_types(argument)


def _format_metavar(key: str, annotation: Any) -> str:
    """Return the choices of `key`, or else a placeholder for its type."""
    if key == "student":
        return "|".join(STUDENT_PRESETS)
    for nested_type in _iterate_nested_types(annotation):
        if get_origin(nested_type) is Literal:
            return "|".join(get_args(nested_type))
        for value_type, metavar in _METAVARS_BY_TYPE.items():
            if (get_origin(nested_type) or nested_type) is value_type:
                return metavar
    return "TEXT"


def _format_default(value: Any) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case list():
            return " | ".join(value)
        case dict():
            return ",".join(f"{name}={number}" for name, number in value.items())
        case _:
            return str(value)


def _get_group_title(key: str) -> str | None:
    if "." in key:
        return key.partition(".")[0]
    return next((title for title, keys in _TOP_LEVEL_GROUPS.items() if key in keys), None)


def _matches_any(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def add_recipe_options(parser: argparse.ArgumentParser, command: Command) -> None:
    """Add an option for every recipe key. The help lists those that `command` shows, grouped by section.

    Values stay strings. The schema validates them, so an option and a YAML key give the same error.
    """
    defaults = flatten_settings(make_recipe(command.base_recipe, {}).model_dump())
    # argparse omits a group whose options are all hidden.
    groups = {title: parser.add_argument_group(title) for title in _TOP_LEVEL_GROUPS}
    groups |= {name: parser.add_argument_group(name) for name in Recipe.model_fields if name not in defaults}
    # The options for parsing a dataset come after the options that name one.
    for key, field in sorted(iterate_fields(), key=lambda item: item[0] in ReadingConfig.model_fields):
        option = f"--{key.replace('_', '-')}"
        if option in command.arguments:
            continue
        container_type, is_flag = get_origin(field.annotation), field.annotation is bool
        default = "" if field.default_factory else _format_default(defaults[key])
        help_text = f"{field.description} [{default}]" if default else f"{field.description}"
        is_shown = _matches_any(key, command.shown_keys) and not _matches_any(key, command.hidden_keys)
        title = _get_group_title(key)
        (groups[title] if title else parser).add_argument(
            option,
            dest=key,
            action="extend" if container_type is list else "store",
            nargs="+" if container_type is list else "?" if is_flag else None,
            const="true" if is_flag else None,
            type=_parse_mapping if container_type is dict else str,
            metavar=_format_metavar(key, field.annotation),
            help=help_text.replace("%", "%%") if is_shown else argparse.SUPPRESS,
        )
