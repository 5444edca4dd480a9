"""The globs of the `exclude` option."""

import glob
import os
import posixpath
import re
from collections.abc import Sequence

from kmeans_dask.io.storage import get_relative_path, is_url


class ExclusionFilter:
    """Matches a relative glob with the end of a path, and an absolute one with the whole path."""

    def __init__(self, patterns: Sequence[str]) -> None:
        expression = "|".join(map(_translate_pattern, patterns))
        self._expression = re.compile(expression) if patterns else None

    def __bool__(self) -> bool:
        return self._expression is not None

    def matches_path(self, location: str) -> bool:
        return bool(self._expression and self._expression.search(location))

    def find_excluded_path(self, location: str, root: str) -> str | None:
        """Return the outermost match among `location` and its directories below `root`."""
        path = root
        for part in get_relative_path(root, location).split("/") if root else [location]:
            if self.matches_path(path := posixpath.join(path, part)):
                return path
        return None


def _translate_pattern(pattern: str) -> str:
    # A directory that matches is excluded with its content, so `drafts/**` equals `drafts`.
    pattern = re.sub(r"\A(\.\.?/|\*\*/)+|(?<=.)(/\*\*|/)+\Z", "", os.path.expanduser(pattern))
    anchor = r"\A" if pattern.startswith("/") or is_url(pattern) else "(?<=/)"
    wildcard = glob.translate(pattern, recursive=True, include_hidden=True, seps="/")
    # As among the inputs, 'scans [1998]' also stands for that literal name.
    return rf"{anchor}(?:{wildcard}|{re.escape(pattern)}\Z)"
