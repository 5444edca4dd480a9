"""Aggregation of a job's ledger records, for both the summary and the HTML report."""

import heapq
import math
import operator
from array import array
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from kmeans_dask.batch.state.records import InputRecord, get_input_key
from kmeans_dask.core.palette import compute_pooled_psnr
from kmeans_dask.core.pixels import Array
from kmeans_dask.redaction import redact

_MAX_WORST_RECORDS = 6
_MAX_FIRST_RECORDS = 12
_MAX_DISTINCT_MESSAGES = 1000
_MAX_BINS = 20
_MAX_BUFFERED_TERMS = 256
_MAX_PEAK_RATIO = 64  # Below the 257 of 16 to 8 bits, with a margin for unequal band counts.


class ErrorHistogram(NamedTuple):
    """The distribution of the PSNR or MSE over the outputs that have a non-zero error."""

    edges: list[float]
    counts: list[int]
    minimum: float
    median: float
    maximum: float


class _AccurateSum:
    """A sum with twice the precision of a float, so that the order of the terms has no effect."""

    def __init__(self) -> None:
        self._terms: list[float] = []

    @property
    def value(self) -> float:
        return math.fsum(self._terms)

    def add_term(self, term: float) -> None:
        self._terms.append(term)
        if len(self._terms) > _MAX_BUFFERED_TERMS:
            total = self.value
            remainder = math.fsum([*self._terms, -total]) if math.isfinite(total) else 0.0
            self._terms = [total, remainder]


class RecordStatistics:
    """A one-pass accumulator of records, which keeps 16 bytes per record.

    Pixel counts, sizes and errors cover only the records whose status is "done".
    """

    def __init__(
        self, records: Iterable[InputRecord] = (), target_psnr: float | None = None
    ) -> None:
        self.common_directory = ""
        """The longest common prefix of the input paths that ends with a slash."""
        self.status_counts = Counter[str]()
        self.message_counts = Counter[str]()
        """The number of failures per error message."""
        self.pixel_count = self.valid_pixel_count = self.bytes_in = self.bytes_out = 0
        self._sse = _AccurateSum()
        self._min_peak_power, self._max_peak_power = math.inf, 0.0
        self._label_counts: list[int] = []
        self.enlarged_count = self.excess_bytes = 0
        """The number of outputs that are larger than their input, and the total difference."""
        self.lossless_count = 0
        self.below_target_count = self.below_target_max_clusters = 0
        """The number of outputs below `target_psnr`, and the size of their largest palette."""
        self._target_psnr = target_psnr or 0
        # The error is relative to the peak, so that 8-bit and 16-bit inputs can be pooled.
        self._normalized_sse, self._psnr_pixel_count = _AccurateSum(), 0
        self._mse_values, self._psnr_values = array("d"), array("d")
        self.first_records: list[InputRecord] = []
        """The first records that have an output."""
        self._worst_heap: list[tuple[float, float, int, InputRecord]] = []
        for record in records:
            self.add_record(record)

    @property
    def sse(self) -> float | None:
        """The total squared error, or None if the inputs' units differ, as 8 and 16 bits do."""
        has_mixed_units = self._max_peak_power > _MAX_PEAK_RATIO**2 * self._min_peak_power
        return None if has_mixed_units else self._sse.value

    @property
    def psnr(self) -> float | None:
        """The PSNR pooled over all valid pixels."""
        if not self._psnr_pixel_count:
            return None
        return compute_pooled_psnr(self._psnr_pixel_count, self._normalized_sse.value)

    @property
    def label_counts(self) -> Array | None:
        """The number of pixels per label, if all inputs share a palette."""
        return np.array(self._label_counts) if self._label_counts else None

    @property
    def has_psnr(self) -> bool:
        """Whether the histogram is of the PSNR. Inputs without a peak value have only an MSE."""
        return bool(self._psnr_values)

    @property
    def worst_records(self) -> list[InputRecord]:
        """The records with the largest errors, in descending order of error."""
        return [entry[-1] for entry in sorted(self._worst_heap, reverse=True)]

    def compute_histogram(self) -> ErrorHistogram | None:
        """Return the histogram of the errors, or None if no output has an error."""
        errors = np.frombuffer(self._psnr_values or self._mse_values)
        if not errors.size:
            return None
        minimum, median, maximum = np.percentile(errors, [0, 50, 100]).tolist()
        bin_width = _round_up_bin_width((maximum - minimum or 1) / _MAX_BINS)
        bins = np.floor(errors / bin_width).astype(int)
        edges = np.arange(bins.min(), bins.max() + 2) * bin_width
        counts = np.bincount(bins - bins.min())
        return ErrorHistogram(edges.tolist(), counts.tolist(), minimum, median, maximum)

    def add_record(self, record: InputRecord) -> None:
        if not self.status_counts:
            self.common_directory = _get_parent_prefix(record.input)
        while not record.input.startswith(self.common_directory):
            self.common_directory = _get_parent_prefix(self.common_directory[:-1])
        self.status_counts[record.status] += 1
        if record.status == "failed":
            message = format_failure_message(record)
            if message in self.message_counts or len(self.message_counts) < _MAX_DISTINCT_MESSAGES:
                self.message_counts[message] += 1
        elif record.status == "done":
            if record.output and len(self.first_records) < _MAX_FIRST_RECORDS:
                self.first_records.append(record)
            self._add_totals(record)
            self._add_psnr(record)
            self._add_to_distribution(record)

    def _add_totals(self, record: InputRecord) -> None:
        self.pixel_count += record.pixels or 0
        self.valid_pixel_count += record.valid_pixels or 0
        self._sse.add_term(record.sse or 0.0)
        if not self._label_counts:
            self._label_counts = record.counts or []
        # Runs on single inputs with `per_image` record the counts of unrelated palettes.
        elif record.counts and len(record.counts) == len(self._label_counts):
            self._label_counts = list(
                map(operator.add, record.counts, self._label_counts, strict=True)
            )
        self.bytes_in += record.bytes_in
        self.bytes_out += record.bytes_out
        if 0 < record.bytes_in < record.bytes_out:  # An in-memory array has no stored size.
            self.enlarged_count += 1
            self.excess_bytes += record.bytes_out - record.bytes_in

    def _add_psnr(self, record: InputRecord) -> None:
        if record.psnr is None or not record.valid_pixels:
            return
        self._normalized_sse.add_term(record.valid_pixels * 10 ** (-record.psnr / 10))
        self._psnr_pixel_count += record.valid_pixels
        if record.mse and math.isfinite(record.psnr):
            peak_power = record.mse * 10 ** (record.psnr / 10)  # Equals bands x peak².
            self._min_peak_power = min(self._min_peak_power, peak_power)
            self._max_peak_power = max(self._max_peak_power, peak_power)
        if record.psnr < self._target_psnr:
            self.below_target_count += 1
            self.below_target_max_clusters = max(self.below_target_max_clusters, record.k or 0)

    def _add_to_distribution(self, record: InputRecord) -> None:
        if record.mse is None or not math.isfinite(record.mse):
            return
        self.lossless_count += record.mse == 0
        if record.mse > 0:
            self._mse_values.append(record.mse)
            if record.psnr is not None and math.isfinite(record.psnr):
                self._psnr_values.append(record.psnr)
        if record.output:
            psnr = math.inf if record.psnr is None else record.psnr
            # The third element is unique, so that records themselves are never compared.
            entry = (-psnr, record.mse, -self.status_counts["done"], record)
            is_full = len(self._worst_heap) == _MAX_WORST_RECORDS
            (heapq.heappushpop if is_full else heapq.heappush)(self._worst_heap, entry)


class RunStatistics(RecordStatistics):
    """Statistics that also keep each failure and warning, by the key of its input."""

    def __init__(
        self, records: Iterable[InputRecord] = (), target_psnr: float | None = None
    ) -> None:
        self.failures: dict[str, str] = {}
        self.warnings: dict[str, list[str]] = {}
        super().__init__(records, target_psnr)

    def add_record(self, record: InputRecord) -> None:
        super().add_record(record)
        if record.status == "failed":
            self.failures[get_input_key(record.input)] = redact(record.cause or "")
        if record.warnings:
            self.warnings[get_input_key(record.input)] = list(record.warnings)


def format_failure_message(record: InputRecord) -> str:
    """Return the error message of `record` without the input's path: 'Is empty (0 bytes).'"""
    message = (record.cause or "").removeprefix(record.input).lstrip(":, ")
    if not message or message == record.cause:
        return message
    return message[0].upper() + message[1:].replace(record.input, "this file")


def _get_parent_prefix(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _round_up_bin_width(width: float) -> float:
    """Return the smallest of ..., 0.5, 1, 2, 5, 10, ... that is at least `width`."""
    scale = 10.0 ** math.floor(math.log10(width))
    return next((scale * factor for factor in (1, 2, 5) if scale * factor >= width), scale * 10)
