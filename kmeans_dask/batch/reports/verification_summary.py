"""The result of `verify`."""

import dataclasses
from typing import Any

from kmeans_dask.formatting import escape_unprintable, format_count, format_duration
from kmeans_dask.redaction import redact

_PROBLEM_NAMES = ("changed", "missing", "stale", "orphaned", "unreadable")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. `str(verification)` is the text that the command line prints.

    Attributes
    ----------
    output : str
        The output file or directory.
    results : int
        The number of results that were checked.
    changed : list[str]
        The results whose content differs from what the job wrote.
    missing : list[str]
        The recorded results that do not exist.
    stale : list[str]
        The results of an earlier version of their input, or of earlier settings.
    orphaned : list[str]
        The results whose input is gone.
    unreadable : list[str]
        The results that could not be checked, because they or their inputs cannot be read.
    exit_status : int
        3 if any of those lists has an entry, and otherwise 0.
    seconds : float
        The duration of the verification.
    notes : list[str]
        Messages about what could not be checked or marked.
    """

    output: str
    results: int
    changed: list[str]
    missing: list[str]
    stale: list[str]
    orphaned: list[str]
    unreadable: list[str]
    seconds: float
    notes: list[str]

    @property
    def exit_status(self) -> int:
        return 3 if self._get_problems() else 0

    def to_dict(self) -> dict[str, Any]:
        """Return the object that the command line prints as JSON.

        Returns
        -------
        dict
            The attributes, except `exit_status`.
        """
        problems = {name: list(map(redact, getattr(self, name))) for name in _PROBLEM_NAMES}
        return dataclasses.asdict(self) | {"output": redact(self.output), **problems}

    def __str__(self) -> str:
        problems = self._get_problems()
        lines = [f"{name:<11}{path}" for name, paths in problems.items() for path in paths]
        counts = ", ".join(f"{len(paths):,} {name}" for name, paths in problems.items())
        lines.append(
            f"{self.output}: checked {format_count(self.results, 'result')} in "
            f"{format_duration(self.seconds)}: {counts or 'no problems'}"
        )
        if self.changed or self.missing or self.stale:
            lines.append("Run the job again to replace changed, missing and stale results.")
        if self.orphaned:
            lines.append(
                "The input of an orphaned result is gone. `prune=True` removes the result."
            )
        return "\n".join(escape_unprintable(redact(line)) for line in [*lines, *self.notes])

    def _get_problems(self) -> dict[str, list[str]]:
        return {name: paths for name in _PROBLEM_NAMES if (paths := getattr(self, name))}
