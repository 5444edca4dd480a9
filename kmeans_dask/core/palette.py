"""The result of a fit, with everything that is needed to apply it to other pixels."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

from kmeans_dask.core.color.space import FeatureSpace, SpaceName
from kmeans_dask.core.convergence import StopReason
from kmeans_dask.core.distance import Distance
from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.core.preprocessing.stage import NO_PREPROCESSING, Preprocessing
from kmeans_dask.errors import InputError
from kmeans_dask.settings import Command


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class BasePalette:
    """Cluster centres and their statistics. `kmeans_dask.Palette` adds prediction and files.

    The field names are stored in users' pickles.
    """

    centers: Array
    """Floats of shape (n_clusters, n_bands), in pixel units. A fit sorts them by lightness."""
    format: PixelFormat
    """The format of the pixels to which the palette applies."""
    space: SpaceName = "rgb"
    """The colour space in which distances are computed."""
    metric: Literal["l2", "l1"] = "l2"
    """The distance metric."""
    band_weights: tuple[float, ...] | None = None
    """The factor for each band's differences: 1 / standard deviation, or the band's scale."""
    preprocessing: Preprocessing = NO_PREPROCESSING
    """The steps that pixels go through before they are compared with the centres."""
    bands: tuple[int | str, ...] = ()
    """The 1-based numbers, or the names, of the selected input bands."""
    excluded_bands: tuple[int, ...] = ()
    """The 1-based numbers of the input bands that were left out because they are marked as bad."""
    stack: bool = False
    """Whether each band was read from a separate file."""
    stack_names: tuple[str, ...] = ()
    """The band names of that stack, which validate the band order of later stacks."""
    stack_pattern: str | None = None
    """The option `stack_pattern` of the fit, which finds the scenes in later directories."""
    channel_axis: int | str | None = None
    """The option `channel_axis` of the fit, which `predict` tries first."""

    counts: Array | None = None
    """The number of fitted pixels in each cluster."""
    sse: float | None = None
    """The sum of squared errors over all fitted pixels and bands, in pixel units."""
    errors: tuple[float, ...] = ()
    """The inertia after each iteration, in the feature space that was clustered."""
    stop_reason: StopReason | None = None
    """The stopping criterion that ended the fit."""
    strategy: Literal["histogram", "blockwise"] | None = None
    """The strategy that the fit used."""
    peak: float | None = None
    """The peak signal for `psnr`: the range of an integer dtype, or of the fitted float values."""

    @property
    def n_clusters(self) -> int:
        """The number of centres."""
        return len(self.centers)

    @property
    def n_iter(self) -> int:
        """The number of iterations that the fit ran."""
        return len(self.errors)

    @property
    def mse(self) -> float | None:
        """`sse` divided by the number of fitted pixels."""
        if self.sse is None or self.counts is None:
            return None
        return self.sse / max(int(self.counts.sum()), 1)

    @property
    def psnr(self) -> float | None:
        """The peak signal-to-noise ratio of the fit, in decibels."""
        return compute_psnr(self.mse, self.format.error_band_count, self.peak)

    @property
    def colors(self) -> Array:
        """The centres rounded to the pixels' dtype, as `quantize` writes them."""
        return FeatureSpace(self.center_format).round_centers(self.centers)

    @property
    def center_format(self) -> PixelFormat:
        """The format that gives the units of the centres: `format`, unless they are normalized."""
        is_normalized = self.preprocessing.normalize
        return (
            self.preprocessing.get_clustered_format(self.format) if is_normalized else self.format
        )

    @property
    def bounds(self) -> Array | None:
        """The lower and upper bound of each class of a single-band palette, otherwise None.

        Bounds are the midpoints of adjacent centres. A value on a bound is in the lower class.
        """
        levels = self.centers[:, 0]
        if self.format.bands > 1 or self.space != "rgb" or (np.diff(levels) <= 0).any():
            return None
        dtype = np.dtype(self.format.dtype)
        limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        edges = np.r_[limits.min, (levels[:-1] + levels[1:]) / 2, limits.max]
        return np.column_stack([edges[:-1], edges[1:]])

    @property
    def distance(self) -> Distance:
        """`metric` combined with `band_weights`."""
        return Distance(self.metric == "l1", self.band_weights, bool(self.preprocessing.min_bands))

    def get_output_values(self, command: Command, paint: Literal["mean", "even"] = "mean") -> Array:
        """Return the pixel value that each label represents in the output of `command`."""
        if command != "quantize":
            return self.centers
        if paint == "mean":
            return self.colors
        if self.format.bands - self.format.alpha > 1:
            raise InputError(
                f"`paint='even'` is for grey images and palettes, but this one has {self.format}."
            )
        centers = self.centers.copy()
        # A palette that a user wrote need not be sorted.
        ranks = centers[:, 0].argsort(kind="stable").argsort()
        centers[:, 0] = ranks * self.format.white_level / max(len(centers) - 1, 1)
        return FeatureSpace(self.format).round_centers(centers)


def compute_psnr(mse: float | None, band_count: int, peak: float | None) -> float | None:
    """Return the PSNR in decibels, where `mse` is summed over bands. It is infinite at `mse` 0."""
    if mse == 0:
        return math.inf
    return 10 * math.log10(band_count * peak**2 / mse) if mse and peak else None


def compute_pooled_psnr(pixel_count: int, normalized_sse: float) -> float:
    """Return the PSNR of several outputs, given the sum of their `sse / (band_count * peak**2)`."""
    return 10 * math.log10(pixel_count / normalized_sse) if normalized_sse else math.inf
