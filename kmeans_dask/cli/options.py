"""Command-line options, generated from the fields of `Settings`."""

import contextlib
import re
from collections.abc import Callable, Collection
from typing import Any

import click

from kmeans_dask.settings import REPEATABLE_OPTIONS, OptionSpec, describe_settings, format_as_flags

_COMMON_HEADING, _GENERAL_HEADING = "Common options", "General options"
_GROUP_HEADINGS = {
    "fit": "Fit options",
    "read": "Input options",
    "write": "Output options",
    "quantize": "Output options",
    "segment": "Output options",
    "run": "Execution options",
}
_COMMON_FLAGS = (
    *("--output", "--n-clusters", "--plot", "--palette", "--per-image", "--dither", "--bands"),
    *("--class-table", "--overwrite", "--dry-run", "--scheduler", "--cluster", "--detach"),
)


class SettingOption(click.Option):
    """The option for one field of `Settings`. Its default is None: `Settings` has the real one."""

    def __init__(self, spec: OptionSpec) -> None:
        self.heading = _GROUP_HEADINGS[spec.group]
        short_flags = ["-k"] if spec.name == "n_clusters" else []
        has_default = spec.default not in (None, ()) and spec.kind != "bool"
        default_text = f"  [default: {spec.default}]" if has_default else ""
        super().__init__(
            [*short_flags, f"--{spec.name.replace('_', '-')}", spec.name],
            default=None,
            help=format_as_flags(spec.description) + default_text,
            metavar=spec.metavar,
            **_get_parser_arguments(spec),
        )


class GroupedCommand(click.Command):
    """A command whose help lists the common options first, and the others by topic."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        common = [option for flag in _COMMON_FLAGS for option in options if flag in option.opts]
        sections: dict[str, list[click.Option]] = {_COMMON_HEADING: common}
        sections |= {heading: [] for heading in (*_GROUP_HEADINGS.values(), _GENERAL_HEADING)}
        for option in options:
            if option not in common:
                sections[getattr(option, "heading", _GENERAL_HEADING)].append(option)
        for heading, members in sections.items():
            if rows := [row for option in members if (row := option.get_help_record(ctx))]:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def define_command(function: Callable[..., None]) -> click.Command:
    """Return `function` as a command with the options --json, --quiet and --verbose."""
    for add_option in (
        click.option("-v", "--verbose", is_flag=True, help="Print debug messages and tracebacks."),
        click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors."),
        click.option("--json", "as_json", is_flag=True, help="Print the result as JSON on stdout."),
    ):
        function = add_option(function)
    return click.command(cls=GroupedCommand)(function)


def add_setting_options(
    *groups: str, exclude: Collection[str] = ()
) -> Callable[[click.Command], click.Command]:
    """Return a decorator that adds an option for each setting in `groups` but not in `exclude`."""

    def add_options(command: click.Command) -> click.Command:
        specs = (spec for spec in describe_settings() if spec.name not in exclude)
        command.params += [SettingOption(spec) for spec in specs if spec.group in groups]
        return command

    return add_options


def get_explicit_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `options` that were given on the command line."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def parse_integer_list(text: str) -> tuple[int, ...]:
    """Parse integers and inclusive ranges that are separated by commas or white space."""
    integers: list[int] = []
    for token in re.split(r"[,\s]+", re.sub(r"(?<=\d)\s*-\s*", "-", text.strip(", "))):
        if re.fullmatch(r"[+-]?\d{1,9}", token):
            integers.append(int(token))
        elif (match := re.fullmatch(r"(\d{1,5})-(\d{1,5})", token)) and (
            values := range(int(match[1]), int(match[2]) + 1)
        ):
            integers += values
        else:
            raise click.BadParameter(
                f"{text!r} is not a list of integers or ascending ranges, such as 4,8,16 or 2-12."
            )
    return tuple(integers)


def _parse_integer_or_string(text: str) -> int | str:
    with contextlib.suppress(ValueError):
        return int(text)
    return text


def _get_parser_arguments(spec: OptionSpec) -> dict[str, Any]:
    """Return the arguments of `click.Option` that parse a value of the type of `spec`."""
    if spec.name in REPEATABLE_OPTIONS:
        return {"multiple": True}
    arguments_by_kind: dict[str, dict[str, Any]] = {
        "bool": {"is_flag": True},
        "int": {"type": int},
        "float": {"type": float},
        "literal": {"type": click.Choice(spec.choices, case_sensitive=False)},
        "union": {"type": _parse_integer_or_string},
    }
    return arguments_by_kind.get(spec.kind, {"type": str})
