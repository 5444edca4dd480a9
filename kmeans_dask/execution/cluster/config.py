"""The cluster file: YAML that specifies a cluster class, its arguments, its size and TLS.

The keys `version`, `module`, `class`, `args` and `kwargs` are those of dask-ctl. A cluster file can
name any importable callable, so it must be trusted like code.
"""

import os
import re
from typing import Annotated, Any, Literal, Self

import msgspec
import yaml
from msgspec import Meta

from kmeans_dask.errors import UsageError
from kmeans_dask.settings import format_suggestion

_INTEGER_KWARGS = ("cores", "processes", "n_workers", "threads_per_worker")


class AdaptiveRange(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The minimum and maximum worker count of an adaptive cluster."""

    maximum: Annotated[int, Meta(ge=1)]
    minimum: Annotated[int, Meta(ge=0)] = 0

    def __post_init__(self) -> None:
        if self.minimum > self.maximum:
            raise ValueError(f"minimum {self.minimum} exceeds maximum {self.maximum}")


class TlsFiles(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The PEM files of the client, scheduler and workers, relative to the cluster file."""

    ca_file: str
    cert: str
    key: str


class ClusterConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The content of the cluster file at `path`. `tls: true` generates temporary certificates."""

    version: Literal[1] = 1
    module: str = "distributed"
    class_name: str = msgspec.field(name="class")
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    scale: Annotated[int, Meta(ge=1)] | None = None
    adapt: AdaptiveRange | None = None
    tls: bool | TlsFiles = False
    path: str = ""

    @classmethod
    def load(cls, path: str) -> Self:
        """Read and validate the cluster file at `path`."""
        fields = _normalize_keys(_read_yaml_mapping(path))
        for section in ("kwargs", "adapt", "tls"):
            if isinstance(fields.get(section), dict):
                fields[section] = _normalize_keys(fields[section])
        try:
            config = msgspec.convert({**fields, "path": path}, cls, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path}: {_format_validation_error(error)}") from None
        if config.scale and config.adapt:
            raise UsageError(f"{path}: 'scale' and 'adapt' are mutually exclusive. Remove one.")
        for name in _INTEGER_KWARGS:
            if str(config.kwargs.get(name)).isdecimal():  # Dask does not accept a quoted number.
                config.kwargs[name] = int(config.kwargs[name])
        return config

    def resolve_path(self, name: str) -> str:
        """Return the absolute path of the existing file `name`, relative to the cluster file."""
        path = os.path.join(os.path.dirname(self.path), os.path.expanduser(name))
        if not os.path.isfile(path):
            raise UsageError(f"{self.path} refers to {path}, but there is no such file.")
        return os.path.abspath(path)


class _ClusterFileLoader(yaml.SafeLoader):
    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """Keep sexagesimal and octal literals as strings.

        YAML 1.1 parses `walltime: 12:00:00` as 43200 and `account: 0123` as 83.
        """
        if re.search(r":|^0\d", node.value):
            return str(node.value)
        return self.construct_yaml_int(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reject a duplicate key, whose last value PyYAML would silently use."""
        node = super().compose_mapping_node(anchor)
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                problem = f"duplicate key {key.value!r}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return node


_ClusterFileLoader.add_constructor("tag:yaml.org,2002:int", _ClusterFileLoader.construct_integer)


def _read_yaml_mapping(path: str) -> dict[Any, Any]:
    """Return the top-level mapping of the YAML file at `path`, without its null values."""
    try:
        with open(path, "rb") as file:
            fields = yaml.load(file, _ClusterFileLoader)
    except OSError as error:
        raise UsageError(f"Cannot read the cluster file {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        # `str(error)` quotes the offending line, which may contain a password.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError, ValueError:
        raise UsageError(f"{path} cannot be parsed as YAML. Save it as UTF-8 text.") from None
    if not isinstance(fields, dict):
        raise UsageError(
            f"{path} is not a YAML mapping. It needs at least a line like 'class: LocalCluster'."
        )
    return {key: value for key, value in fields.items() if value is not None}


def _normalize_keys(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).replace("-", "_"): value for key, value in fields.items()}


def _format_validation_error(error: msgspec.ValidationError) -> str:
    """Reword msgspec's message in terms of the cluster file's keys."""
    if unknown := re.search(r"unknown field `(.*?)`", str(error)):
        valid_keys = {
            name
            for section in (ClusterConfig, AdaptiveRange, TlsFiles)
            for name in section.__struct_encode_fields__
        }
        hint = format_suggestion(unknown[1], valid_keys - {unknown[1], "path"})
        return f"unknown key {unknown[1]!r}.{hint or ' Arguments of the class go under kwargs.'}"
    problem, _, key_path = str(error).replace("`", "").replace(" | null", "").partition(" - at $.")
    problem = problem.replace("Object missing required field", "Missing the key")
    return f"{problem[0].lower()}{problem[1:]}{f' in {key_path}' if key_path else ''}."
