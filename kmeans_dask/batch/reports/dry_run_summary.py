"""The result of a dry run."""

import dataclasses
from typing import Any, ClassVar

from kmeans_dask.formatting import escape_unprintable, format_bytes, format_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class DryRun:
    """The work that a job would do, as returned for `dry_run=True`.

    Attributes
    ----------
    files : int
        The number of inputs.
    skipped : int
        The number of inputs that an earlier run finished.
    failures : dict[str, str]
        The error message for each input whose header cannot be read or used.
    failed : int
        The length of `failures`.
    pixels : int
        The total number of pixels in the inputs.
    bytes_in : int
        The total stored size of the inputs.
    strategy : str
        A description of the fitting strategy.
    passes : str
        A description of the number of passes over the pixels.
    worker_memory : int
        The estimated memory of one worker thread in bytes, without the chunk cache.
    output : str
        The output file or directory.
    outputs : list[str]
        The paths of the first five outputs that would be written.
    ignored : dict[str, str]
        The reason for each file or directory that the search passed over, by path.
    pruned : list[str]
        The results that `prune` would remove.
    """

    files: int
    skipped: int
    failures: dict[str, str]
    pixels: int
    bytes_in: int
    strategy: str
    passes: str
    worker_memory: int
    output: str
    outputs: list[str]
    ignored: dict[str, str]
    pruned: list[str]
    exit_status: ClassVar[int] = 0

    @property
    def failed(self) -> int:
        return len(self.failures)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that the command line prints as JSON.

        Returns
        -------
        dict
            The attributes, with `dry_run` set to True and `done` set to 0.
        """
        return dataclasses.asdict(self) | {"dry_run": True, "done": 0, "failed": self.failed}

    def __str__(self) -> str:
        skipped_text = f", {self.skipped:,} already done" if self.skipped else ""
        rows = [
            ("Files", f"{self.files:,} ({format_bytes(self.bytes_in)}){skipped_text}"),
            ("Pixels", f"{self.pixels:,}"),
            ("Strategy", self.strategy),
            ("Passes", self.passes),
            ("Memory", f"about {format_bytes(self.worker_memory)} per worker thread"),
            *(("Output", location) for location in self.outputs),
        ]
        unlisted_count = self.files - self.skipped - self.failed - len(self.outputs)
        if unlisted_count > 0 and self.outputs != [self.output]:
            rows.append(("", f"and {unlisted_count:,} more"))
        if self.ignored:
            example = next(iter(self.ignored))
            rows.append(
                ("Ignored", f"{format_count(len(self.ignored), 'path')}, such as {example}")
            )
        rows += (("To prune", location) for location in self.pruned)
        rows += (("Would fail", message) for message in self.failures.values())
        return "\n".join(f"{label:<11}{escape_unprintable(text)}" for label, text in rows)
