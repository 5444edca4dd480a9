"""The description of a job, and the TOML job file that stores one."""

import dataclasses
import os
import posixpath
import tomllib
from collections.abc import Callable, Mapping
from typing import Any, get_args

from kmeans_dask.errors import UsageError
from kmeans_dask.io.masks.template import starts_with_input_directory
from kmeans_dask.io.storage import exists, is_url, normalize_path, read_bytes
from kmeans_dask.settings import OPTION_NAMES, TABLE_OPTIONS, Command, Settings, format_suggestion

_PATH_OPTIONS = ("palette", "mask", "cluster", "scheduler_file", "legend", *TABLE_OPTIONS)
_CLUSTER_OPTIONS = ("scheduler", "scheduler_file", "cluster")
_REQUIRED_KEYS = ("command", "inputs", "output")
_COMMAND_LINE_ONLY_OPTIONS = ("detach", "json", "quiet", "verbose")
_KEY_ALIASES = {"k": "n_clusters"}


@dataclasses.dataclass(frozen=True)
class Job:
    """A command with its inputs, its output and its settings."""

    command: Command
    inputs: tuple[str, ...]
    """The unexpanded patterns: files, stores, directories, globs, `@list.txt` and URLs."""
    output: str
    settings: Settings

    def resolve_relative_paths(self, directory: str = ".") -> Job:
        """Return the job with its relative paths resolved against `directory`."""
        base_directory = normalize_path(directory)

        def resolve_path(path: str) -> str:
            return normalize_path(
                path if is_url(path) else posixpath.join(base_directory, os.path.expanduser(path))
            )

        paths = {name: getattr(self.settings, name) for name in _PATH_OPTIONS}
        if starts_with_input_directory(self.settings.mask or ""):
            del paths["mask"]
        init = self.settings.init
        if "." in init or "/" in init or os.path.isfile(resolve_path(init)):
            paths["init"] = init
        return Job(
            self.command,
            tuple(_resolve_input_pattern(pattern, resolve_path) for pattern in self.inputs),
            self.output and _keep_trailing_slash(resolve_path(self.output), self.output),
            self.settings.replace(
                **{name: resolve_path(path) for name, path in paths.items() if path}
            ),
        )


def load_job(
    path: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    output: str | None = None,
) -> Job:
    """Read a job file: flat TOML of `command`, `inputs`, `output` and any settings.

    Its paths are relative to its directory, and `report` defaults to true. `overrides` and
    `output` replace its values. Any error raises `UsageError`.
    """
    location = normalize_path(os.fspath(path))
    try:
        table = _read_toml(location)
        if output:
            table["output"] = _keep_trailing_slash(normalize_path(output), output)
        job = _parse_job(table).resolve_relative_paths(posixpath.dirname(location))
    except UsageError as error:
        # Without backticks, the command line does not rewrite the file's keys as flags.
        raise UsageError(f"{os.fspath(path)}: {str(error).replace('`', '')}") from None
    options = dataclasses.asdict(job.settings)
    if overrides and overrides.keys() & set(_CLUSTER_OPTIONS):
        options |= dict.fromkeys(_CLUSTER_OPTIONS)
    return dataclasses.replace(
        job, settings=Settings.from_mapping({**options, **(overrides or {})})
    )


def _keep_trailing_slash(location: str, original: str) -> str:
    """Return `location` with the slash that marks `original` as a directory."""
    return posixpath.join(location, "") if original.endswith("/") else location


def _read_toml(location: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_bytes(location).decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(
            f"{error.strerror or 'No such file'}. Check the job file's path."
        ) from None
    except UnicodeDecodeError:
        raise UsageError("The file is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{error}.\nWrite each line as TOML, such as output = 'results'; "
            "a path with backslashes needs single quotes."
        ) from None


def _parse_job(table: dict[str, Any]) -> Job:
    options = _normalize_keys(table)
    has_attached_output = "attach" in options and "output" not in options
    options |= {"output": ""} if has_attached_output else {}
    for key in _REQUIRED_KEYS:
        if key not in options:
            raise UsageError(f"{key} is missing. A job needs command, inputs and output.")
    command, inputs, output = (options.pop(key) for key in _REQUIRED_KEYS)
    if command not in (commands := get_args(Command)):
        suggestion = (
            format_suggestion(str(command).lower(), commands)
            or f" Choose from {', '.join(commands)}."
        )
        raise UsageError(f"command is {command!r}.{suggestion}")
    inputs = inputs if isinstance(inputs, list) else [inputs]
    if not inputs:
        raise UsageError("inputs is empty. Specify a file, a directory, a glob or @list.txt.")
    path_items = [(name, options[name]) for name in _PATH_OPTIONS if name in options]
    path_items += [] if has_attached_output else [("output", output)]
    for key, path in (*(("inputs", path) for path in inputs), *path_items):
        _check_path(key, path)
    return Job(command, tuple(inputs), output, Settings.from_mapping({"report": True, **options}))


def _normalize_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Return `table` with canonical keys: `n-clusters` and `k` become `n_clusters`."""
    valid_keys = (*_REQUIRED_KEYS, *OPTION_NAMES)
    options = {}
    for key, value in table.items():
        name = key.lstrip("-").replace("-", "_")
        name = _KEY_ALIASES.get(name, name)
        if isinstance(value, dict):
            raise UsageError(
                f"[{key}] is a table, but a job file is flat. Remove the table header."
            )
        if name in _COMMAND_LINE_ONLY_OPTIONS:
            raise UsageError(f"{key} is not a job file key. Pass --{name} on the command line.")
        if name not in valid_keys:
            raise UsageError(f"Unknown key {key!r}.{format_suggestion(name.lower(), valid_keys)}")
        if name in options:
            raise UsageError(f"{name} is given twice. Keep one.")
        options[name] = value
    return options


def _check_path(key: str, path: object) -> None:
    if not isinstance(path, str) or not path:
        raise UsageError(f"{key} is {path!r}, but must be a quoted path.")
    if any(character < " " for character in path):
        # In TOML, "scans\new" is a valid string that contains a line break.
        raise UsageError(f"{key} is {path!r}. A path with backslashes needs single quotes.")


def _resolve_input_pattern(pattern: str, resolve_path: Callable[[str], str]) -> str:
    """Resolve `pattern`, and keep the '@' prefix of a list file."""
    if pattern.startswith("@") and not exists(resolve_path(pattern)):
        return "@" + resolve_path(pattern[1:])
    return resolve_path(pattern)
