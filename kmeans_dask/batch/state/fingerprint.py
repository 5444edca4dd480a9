"""The settings that affect a job's outputs, in a form that can be stored and compared."""

import dataclasses
import hashlib

from kmeans_dask.io.storage import (
    normalize_path,
    read_bytes,
    stat_path,
)
from kmeans_dask.settings import TABLE_OPTIONS, Command, Settings

type SettingsFingerprint = dict[str, str]
"""The settings as text, by name. Defaults are omitted, so that a later version can add options."""

# A new option is assumed to affect the outputs unless it is listed here.
_OUTPUT_INDEPENDENT_OPTIONS = {
    *("overwrite", "dry_run", "report", *TABLE_OPTIONS, "exclude", "keep_times", "prune"),
    *("workers", "cache", "scheduler", "scheduler_file", "cluster"),
}


def compute_settings_fingerprint(command: Command, settings: Settings) -> SettingsFingerprint:
    """Return the fingerprint of `command` and `settings`.

    A palette file is identified by its content, and not by its path.
    """
    values = get_nondefault_settings(settings)
    for name in ("palette", "init"):
        file = stat_path(normalize_path(getattr(settings, name))) if name in values else None
        if file and not file.is_directory:
            values[name] = f"file {compute_content_digest(read_bytes(file.location))}"
    return {"command": command, **values}


def compute_content_digest(content: bytes) -> str:
    """Return the hexadecimal digest that identifies a palette in a fingerprint."""
    return hashlib.sha256(content).hexdigest()[:16]


def get_nondefault_settings(settings: Settings) -> dict[str, str]:
    """Return the options that affect the outputs and differ from their defaults, as text."""
    defaults = _format_settings(Settings())
    values = {
        name: value for name, value in _format_settings(settings).items() if value != defaults[name]
    }
    if settings.init != "bradley-fayyad":  # The only method whose result depends on the chunks.
        values.pop("chunk_size", None)
    return values


def describe_changes(old: SettingsFingerprint, new: SettingsFingerprint) -> str:
    """Describe the differences, such as 'n_clusters was 16, now 8'. Return '' if there is none."""
    defaults = _format_settings(Settings())
    return "; ".join(
        f"{name} was {old.get(name, defaults.get(name))}, now {new.get(name, defaults.get(name))}"
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    )


def _format_settings(settings: Settings) -> dict[str, str]:
    values = dataclasses.asdict(settings)
    values["n_clusters"] = settings.max_clusters
    values["keep"] = [f"#{bytes(color).hex()}" for color in settings.fixed_colors]
    return {
        name: _format_value(value)
        for name, value in values.items()
        if name not in _OUTPUT_INDEPENDENT_OPTIONS
    }


def _format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(str, value)) or "unset"
    if isinstance(value, bool):
        return "on" if value else "off"
    return "unset" if value is None else str(value)
