"""k-means colour quantization and segmentation of very large or very many images, on Dask."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from kmeans_dask._version import __version__
from kmeans_dask.errors import ClusterError, InputError, KMeansDaskError, OutputError, UsageError
from kmeans_dask.redaction import redact_log_record

if TYPE_CHECKING:
    from kmeans_dask.api import Palette, fit, fit_per_image, open_image, quantize, segment, verify
    from kmeans_dask.batch.reports.dry_run_summary import DryRun
    from kmeans_dask.batch.reports.summary import Summary
    from kmeans_dask.batch.reports.verification_summary import Verification
    from kmeans_dask.estimator import KMeans as KMeans

# `KMeans` is omitted, so that `import *` works without scikit-learn.
__all__ = [
    "ClusterError",
    "DryRun",
    "InputError",
    "KMeansDaskError",
    "OutputError",
    "Palette",
    "Summary",
    "UsageError",
    "Verification",
    "__version__",
    "fit",
    "fit_per_image",
    "open_image",
    "quantize",
    "segment",
    "verify",
]

logging.getLogger("kmeans_dask").addFilter(redact_log_record)


def __getattr__(name: str) -> Any:
    # Import on first use, so that `kmeans-dask --help` does not load numba.
    if name not in __dir__():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = "estimator" if name == "KMeans" else "api"
    globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module_name}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "KMeans"]
