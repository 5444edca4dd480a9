"""The lists of files that need attention, which the summary counts and the report names."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kmeans_dask.formatting import escape_unprintable, format_count
from kmeans_dask.redaction import redact

_MAX_PRINTED_ROWS = 5

_KEPT_ORPHANS_NOTE = "A result is kept if it was modified, or if this run does not cover its input."


class FileList(NamedTuple):
    """Files that have one kind of finding."""

    name: str
    """The attribute of `Summary`, and the ID of the section in the report."""
    title: str
    advice: str
    rows: Sequence[tuple[str, str]]
    """Each location, with its details or an empty string."""

    def format_lines(self) -> Iterator[str]:
        """Yield the title and the first rows, for a terminal."""
        yield f"{self.title}{'. ' + self.advice if self.advice else ':'}"
        for location, details in self.rows[:_MAX_PRINTED_ROWS]:
            text = details if location in details else ": ".join(filter(None, (location, details)))
            yield f"  {escape_unprintable(redact(text))}"
        if (unlisted_count := len(self.rows) - _MAX_PRINTED_ROWS) > 0:
            yield f"  and {unlisted_count:,} more"


def make_file_lists(
    *,
    warnings: dict[str, list[str]],
    stale: list[str],
    orphaned: list[str],
    pruned: list[str],
    ignored: dict[str, str],
    can_prune: bool,
) -> list[FileList]:
    """Return the non-empty lists for the attributes of a `Summary`."""
    file_lists = [
        FileList(
            "warnings",
            f"{format_count(len(warnings), 'file has', 'files have')} warnings",
            "",
            [(location, text) for location, texts in warnings.items() for text in texts],
        ),
        FileList(
            "stale",
            f"{format_count(len(stale), 'result is', 'results are')} stale",
            "A stale result is kept until a run can replace it.",
            [(location, "") for location in stale],
        ),
        FileList(
            "orphaned",
            f"{format_count(len(orphaned), 'result has', 'results have')} no input",
            "`prune=True` removes such results." if can_prune else _KEPT_ORPHANS_NOTE,
            [(location, "") for location in orphaned],
        ),
        FileList(
            "pruned",
            f"Removed {format_count(len(pruned), 'result')} without an input",
            "",
            [(location, "") for location in pruned],
        ),
        FileList(
            "ignored",
            f"The search ignored {format_count(len(ignored), 'path')}",
            "",
            list(ignored.items()),
        ),
    ]
    return [file_list for file_list in file_lists if file_list.rows]
