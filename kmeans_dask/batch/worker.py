"""The worker side of a job: process each input of a batch, and make its ledger record."""

import dataclasses
import errno
import time
import traceback
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from kmeans_dask.batch.image_processor import ImageProcessor, ProcessedImage
from kmeans_dask.batch.inputs.collection import InputFile
from kmeans_dask.batch.inputs.content import compute_input_digest, should_hash
from kmeans_dask.batch.reports.input_warnings import collect_warnings
from kmeans_dask.batch.reports.manifest import compute_sha256
from kmeans_dask.batch.state.paths import wrap_write_errors
from kmeans_dask.batch.state.records import InputRecord
from kmeans_dask.batch.tables.class_statistics import compute_class_statistics
from kmeans_dask.batch.tables.image_statistics import compute_image_statistics
from kmeans_dask.core.color.space import FeatureSpace
from kmeans_dask.core.palette import BasePalette, compute_psnr
from kmeans_dask.engine.chunking import fits_in_memory, should_split_image
from kmeans_dask.engine.fit import describe_empty_bands
from kmeans_dask.engine.sources import count_pixels
from kmeans_dask.errors import InputError, KMeansDaskError, OutputError
from kmeans_dask.execution.batches import RunnerMap
from kmeans_dask.execution.context import ExecutionContext
from kmeans_dask.io import storage
from kmeans_dask.io.formats.base_writer import OutputTooLargeError
from kmeans_dask.io.raster import Raster
from kmeans_dask.io.sources import FileSource
from kmeans_dask.io.storage import compute_digest
from kmeans_dask.redaction import redact

# These errors would recur for every other input, so they end the job.
_FATAL_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)
_MIN_CHECKPOINTED_DIGEST_BYTES = 1 << 30


class WorkItem(NamedTuple):
    input_file: InputFile
    source: FileSource
    target: str
    """The value of `OutputPaths.get_stem`."""
    max_bytes: int | None = None


class ItemResult(NamedTuple):
    record: InputRecord
    palette: BasePalette | None = None
    """The palette, if the job has one input."""
    traceback_text: str | None = None
    """The traceback of a failure. The driver logs it, because users rarely see a worker's log."""
    error_type: type[KMeansDaskError] = InputError
    """The exception to raise for a failure, if the job has one input."""


@dataclasses.dataclass(frozen=True)
class BatchWorker:
    """Runs `processor` on the inputs of a job, and converts each outcome to a record."""

    processor: ImageProcessor
    input_count: int
    """The number of inputs of the whole job."""
    settings_digest: int = 0

    def process_batch(
        self, items: Sequence[WorkItem], target_seconds: float
    ) -> list[ItemResult | None]:
        """Process `items` in order, and stop early after twice `target_seconds`."""
        results: list[ItemResult | None] = []
        deadline = time.monotonic() + 2 * target_seconds
        while len(results) < len(items) and time.monotonic() < deadline:
            results.append(self.process_item(items[len(results)], None))
        if lease := self.processor.lease:
            lease.sync_if_remote(
                filter(None, (result and result.record.output for result in results))
            )
        return results

    def process_item(self, item: WorkItem, context: ExecutionContext | None) -> ItemResult | None:
        """Process one input. An invalid input gives a failure record, and a full disk raises.

        `context` is None inside a task. A large image then gives None, and is left to the driver.
        """
        with collect_warnings() as messages:
            result = self._convert_input(item, context)
        if not (result and messages):
            return result
        warnings = (*messages, *result.record.warnings)
        return result._replace(record=msgspec.structs.replace(result.record, warnings=warnings))

    def _convert_input(self, item: WorkItem, context: ExecutionContext | None) -> ItemResult | None:
        start_time, input_file = time.monotonic(), item.input_file
        try:
            pages = self.processor.reader.open_pages(item.source)
            if not context and self._requires_driver(pages):
                return None
            parallel_map = RunnerMap(context.runner, "digest") if context else storage.SERIAL_MAP
            input_digest = self._compute_input_digest(input_file, parallel_map, context)
            processor = dataclasses.replace(
                self.processor,
                max_bytes=item.max_bytes,
                source_key=compute_digest(
                    input_digest or input_file.fingerprint, self.settings_digest
                ),
            )
            image = processor.process_image(pages, item.target, context or ExecutionContext())
            seconds = time.monotonic() - start_time
            record = self._make_record(input_file, pages, image, seconds, parallel_map)
        except OutputTooLargeError:
            record = input_file.make_record("larger")
            return ItemResult(msgspec.structs.replace(record, input_digest=input_digest))
        except (InputError, OutputError, MemoryError, OSError) as error:
            if isinstance(error, OSError) and error.errno in _FATAL_WRITE_ERRNOS:
                with wrap_write_errors(item.target):
                    raise
            return ItemResult(
                input_file.make_record("failed", self._format_error(error, item)),
                traceback_text=redact(traceback.format_exc()),
                error_type=OutputError if isinstance(error, OutputError | OSError) else InputError,
            )
        record = msgspec.structs.replace(record, input_digest=input_digest)
        return ItemResult(record, image.labeler.palette if self.input_count == 1 else None)

    def _compute_input_digest(
        self,
        input_file: InputFile,
        parallel_map: storage.ParallelMap,
        context: ExecutionContext | None,
    ) -> int:
        """Return the digest for the input's record. That of a large input is checkpointed."""
        if not should_hash(input_file):
            return 0
        is_large = input_file.size > _MIN_CHECKPOINTED_DIGEST_BYTES
        blob_store = context.blob_store if context and is_large else None
        blob_name = f"digest-{input_file.fingerprint}"
        if blob_store and any(saved := blob_store.load(blob_name) or b""):
            return int.from_bytes(saved)
        ignore_labels = bool(self.processor.settings.attach)
        digest = compute_input_digest(input_file, parallel_map, ignore_labels=ignore_labels)
        if blob_store:
            blob_store.save(blob_name, digest.to_bytes(8))
        return digest

    def _requires_driver(self, pages: list[Raster]) -> bool:
        """Return whether the image needs several tasks or checkpoints, which the driver manages."""
        chunk_size = self.processor.settings.chunk_size
        needs_checkpoints = self.input_count == 1 and not fits_in_memory(pages, chunk_size)
        return needs_checkpoints or should_split_image(pages, chunk_size, self.input_count)

    def _make_record(
        self,
        input_file: InputFile,
        pages: list[Raster],
        image: ProcessedImage,
        seconds: float,
        parallel_map: storage.ParallelMap,
    ) -> InputRecord:
        settings = self.processor.settings
        record = msgspec.structs.replace(input_file.make_record("done"), seconds=seconds)
        if self.processor.command != "fit":
            record = msgspec.structs.replace(
                record,
                bytes_out=storage.get_total_size(image.output, parallel_map),
                sha256=compute_sha256(image.output, parallel_map),
            )
        with_counts = not settings.per_image or self.input_count == 1
        return add_statistics(record, pages, image, with_counts=with_counts)

    def _format_error(self, error: Exception, item: WorkItem) -> str:
        if isinstance(error, MemoryError):
            return (
                f"{item.input_file.location} does not fit in memory. "
                f"Reduce `chunk_size` (now {self.processor.settings.chunk_size}) or `workers`."
            )
        if isinstance(error, OSError):
            reason = error.strerror or error
            return redact(f"Cannot write {item.target}: {reason}. Choose another output.")
        return str(error)


def add_statistics(
    record: InputRecord, pages: list[Raster], image: ProcessedImage, *, with_counts: bool = True
) -> InputRecord:
    """Return `record` with the output path and the error statistics of `image`."""
    output, labeler, statistics, reader = image
    palette, partial_sums = labeler.palette, statistics.partial_sums
    counts = [int(count) for count in partial_sums.counts.tolist()]
    sse = labeler.compute_sse(statistics)
    mse = sse / sum(counts) if any(counts) else None
    warning = None if any(counts) else describe_empty_bands(pages[0], reader)
    peak = palette.peak or FeatureSpace(palette.format).peak
    return msgspec.structs.replace(
        record,
        output=None if labeler.command == "fit" else output,
        pixels=count_pixels(pages),
        valid_pixels=sum(counts),
        k=len(counts),
        n_iter=palette.n_iter,
        sse=sse,
        mse=mse,
        psnr=compute_psnr(mse, palette.format.error_band_count, peak),
        counts=counts if labeler.legend or (with_counts and not reader.settings.per_axis) else None,
        warnings=(warning,) if warning else (),
        classes=(
            compute_class_statistics(labeler, statistics, reader, pages)
            if labeler.options.class_table
            else None
        ),
        image_statistics=(
            compute_image_statistics(labeler, statistics, reader, pages)
            if labeler.options.image_table
            else None
        ),
    )
