"""Serialization of partial results, from which a later run of the same version resumes.

The format is a line with the package version, the CRC-32 of the pickle, and the pickle. The version
is outside the pickle because a pickle names classes that another version may have moved or changed.
"""

import io
import pickle
import zlib
from typing import Any

from kmeans_dask._version import __version__
from kmeans_dask.core.histogram import (
    ComputeHistogram,
    HashHistogram,
    HistogramOverflow,
    KeyHistogram,
)
from kmeans_dask.core.labeling.chunk_labeler import ErrorStatistics
from kmeans_dask.core.labeling.plane_labeler import PlaneStatistics
from kmeans_dask.core.partial_sums import PartialSums
from kmeans_dask.core.pixels import PixelFormat
from kmeans_dask.core.points import FeatureRange, Points
from kmeans_dask.core.reductions import FarthestPoints, PartialResults
from kmeans_dask.core.sampling import PixelSample
from kmeans_dask.engine.passes.blocks import BlockResult, InputFailure

_ALLOWED_NUMPY_NAMES = {"ndarray", "dtype", "_reconstruct", "_frombuffer", "scalar"}
_ALLOWED_CLASSES = {
    (cls.__module__, cls.__name__)
    for cls in (
        BlockResult,
        ComputeHistogram,
        ErrorStatistics,
        FarthestPoints,
        FeatureRange,
        HashHistogram,
        HistogramOverflow,
        InputFailure,
        KeyHistogram,
        PartialResults,
        PartialSums,
        PixelFormat,
        PixelSample,
        PlaneStatistics,
        Points,
    )
}


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads only partial results. Other users may have write access to the output directory."""

    def find_class(self, module: str, name: str) -> Any:
        is_numpy = module.partition(".")[0] == "numpy" and not module.endswith("__main__")
        if not ((is_numpy and name in _ALLOWED_NUMPY_NAMES) or (module, name) in _ALLOWED_CLASSES):
            raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a partial result.")
        return super().find_class(module, name)


def serialize(value: object) -> bytes:
    """Return the pickle of `value`, preceded by the package version and a checksum."""
    payload = pickle.dumps(value, protocol=5)
    return _make_header(payload) + payload


def deserialize(data: bytes) -> Any:
    """Return the value in `data`, or None if another version wrote it or it is corrupt.

    A power failure can leave a truncated file.
    """
    header_size = len(_make_header(b""))
    header, payload = data[:header_size], data[header_size:]
    if header != _make_header(payload):
        return None
    try:
        return _RestrictedUnpickler(io.BytesIO(payload)).load()
    # An upgrade of NumPy can move the functions that its pickles name.
    except pickle.UnpicklingError, EOFError, ImportError, AttributeError:
        return None


def _make_header(payload: bytes) -> bytes:
    return f"kmeans-dask {__version__}\n".encode() + zlib.crc32(payload).to_bytes(4)
