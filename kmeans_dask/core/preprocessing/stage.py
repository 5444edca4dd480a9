"""The parameters and the steps of preprocessing, which fitting and labelling share.

The steps are, in order: mask, smooth, normalize. For integer input, the last two round to a binary
grid. Sums of the results are then exact in float64, so the centres do not depend on the chunks.
"""

import dataclasses
import functools
from typing import Annotated, Literal, Self

import numpy as np
from msgspec import Meta

from kmeans_dask.core.pixels import Array, MaskedChunk, PixelFormat, Shape, Window, expand_window
from kmeans_dask.core.points import UNWEIGHTED, ChunkLocation, Points, as_kernel_input
from kmeans_dask.errors import InputError
from kmeans_dask.settings import MAX_SMOOTH_SIGMA, Positive

_TRUNCATION_SIGMAS = 4  # As in scipy.ndimage.
_SMOOTHING_STEP, _NORMALIZATION_STEP = 2.0**-8, 2.0**-20
_MAX_BANDS_FOR_BANDWISE_LOOP = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The options of the same names, and what a fit derives from them. False if it has no step.

    Users' pickled palettes store this class's module, name and field names.
    """

    min_bands: Positive | None = None
    background: Literal["bright", "dark"] | None = None
    background_threshold: float | None = None
    """A pixel is background if all its bands are above (bright) or below (dark) this value."""
    smooth: Annotated[float, Meta(ge=0, le=MAX_SMOOTH_SIGMA)] = 0.0
    rounds_smoothed: bool = False
    """Whether smoothed integers are rounded to their dtype, because they are used as colours."""
    normalize: Literal["l2", "sum"] | None = None

    def __bool__(self) -> bool:
        return bool(self.min_bands or self.background or self.smooth or self.normalize)

    def replace(self, **changes: object) -> Self:
        """Return a copy with `changes` applied."""
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def radius(self) -> int:
        """The distance along y and x, in pixels, up to which pixels affect each other."""
        return int(_TRUNCATION_SIGMAS * self.smooth + 0.5)

    def get_halo_window(self, window: Window, shape: Shape) -> Window:
        """Return the window on which the result for `window` depends, in an image of `shape`."""
        return expand_window(window, self.radius, shape)

    def check_format(self, pixel_format: PixelFormat) -> None:
        """Raise `InputError` if a step cannot be applied to pixels of `pixel_format`."""
        band_count = pixel_format.bands - pixel_format.alpha
        if self.min_bands and self.min_bands > band_count:
            raise InputError(
                f"`min_bands` is {self.min_bands}, but the pixels have {pixel_format}. "
                f"Reduce it to {band_count} or less."
            )
        if self.normalize and band_count == 1:
            raise InputError(
                f"`normalize='{self.normalize}'` requires at least 2 bands, "
                f"but the pixels have {pixel_format}."
            )

    def get_clustered_format(self, pixel_format: PixelFormat) -> PixelFormat:
        """Return the format that all steps give to pixels of `pixel_format`."""
        if self.normalize:
            return PixelFormat("float32", pixel_format.bands)
        if self.min_bands or (self.smooth and not self.rounds_smoothed):
            dtype = np.result_type(pixel_format.dtype, np.float32).name
            return dataclasses.replace(pixel_format, dtype=dtype)
        return pixel_format

    def extract_points(
        self,
        chunk: MaskedChunk,
        pixel_format: PixelFormat,
        crop: Window,
        location: ChunkLocation | None = None,
    ) -> Points:
        """Apply all steps to the window `crop` of `chunk`, which also covers its halo."""
        points = self.prepare_points(chunk, pixel_format, crop)
        values = self.normalize_values(points.values, pixel_format)
        if values is not points.values:
            points = dataclasses.replace(points, values=values, features=values, value_range=None)
        return dataclasses.replace(points, location=location)

    def prepare_points(self, chunk: MaskedChunk, pixel_format: PixelFormat, crop: Window) -> Points:
        """Apply the steps before `normalize_values` to the window `crop` of `chunk`."""
        chunk = self.smooth_chunk(self.mask_chunk(chunk, pixel_format), pixel_format, crop)
        return self.select_points(chunk, pixel_format)

    def select_points(self, chunk: MaskedChunk, pixel_format: PixelFormat) -> Points:
        """Return the valid pixels of a result of `mask_chunk` or `smooth_chunk`."""
        if not self.min_bands:
            return Points.from_chunk(chunk, pixel_format.bands)
        values, valid = self._copy_valid_bands(chunk, pixel_format.bands, compact=True)
        return Points(values, UNWEIGHTED, values, valid=None if valid.all() else valid)

    def mask_chunk(self, chunk: MaskedChunk, pixel_format: PixelFormat) -> MaskedChunk:
        """Mark background and pixels of too few bands as no data. Missing bands become NaN.

        If `min_bands` is the only such step, `select_points` applies it, which saves a copy.
        """
        band_count = pixel_format.bands - pixel_format.alpha
        values, valid = chunk
        if self.min_bands and (self.smooth or self.background):
            rows, is_selected = self._copy_valid_bands(chunk, band_count, compact=False)
            shape = values.shape[:-1]
            values, valid = rows.reshape(*shape, band_count), is_selected.reshape(shape)
        if self.background_threshold is not None:
            is_foreground = self.find_foreground(values[..., :band_count])
            valid = is_foreground if valid is None else valid & is_foreground
        return MaskedChunk(values, valid)

    def compute_background_levels(self, values: Array) -> Array:
        """Return each pixel's lowest value if the background is bright, and else its highest."""
        function = np.fmin if self.background == "bright" else np.fmax
        if values.shape[-1] > _MAX_BANDS_FOR_BANDWISE_LOOP:
            return np.asarray(function.reduce(values, axis=-1))
        return functools.reduce(function, np.unstack(values, axis=-1))

    def find_foreground(self, values: Array) -> Array:
        """Return which pixels of `values`, which have no alpha band, are not background."""
        levels, threshold = self.compute_background_levels(values), self.background_threshold
        assert threshold is not None
        # An integer threshold avoids converting each level to a float.
        is_integer = levels.dtype.kind != "f"
        if self.background == "bright":
            return levels <= (int(np.floor(threshold)) if is_integer else np.float64(threshold))
        return levels >= (int(np.ceil(threshold)) if is_integer else np.float64(threshold))

    def smooth_chunk(
        self, chunk: MaskedChunk, pixel_format: PixelFormat, crop: Window
    ) -> MaskedChunk:
        """Return the smoothed window `crop` of `chunk`, which is a result of `mask_chunk`."""
        if not self.smooth:
            return chunk
        from kmeans_dask.core.preprocessing.smoothing import smooth_window

        values = chunk.values[..., : pixel_format.bands]
        valid = np.ones(values.shape[:-1], bool) if chunk.valid is None else chunk.valid
        is_float = values.dtype.kind == "f"
        if is_float and not self.min_bands and not (is_finite := np.isfinite(values)).all():
            valid = valid & is_finite.all(axis=-1)
        band_valid = valid[..., None] & np.isfinite(values) if self.min_bands else valid[..., None]
        step = 1.0 if self.rounds_smoothed else _SMOOTHING_STEP
        if np.dtype(pixel_format.dtype).kind == "f":
            step = 0.0
        means = smooth_window(values, band_valid, crop, self.smooth, self.radius, step)
        if self.rounds_smoothed and not is_float:
            means = np.nan_to_num(means, copy=False).astype(values.dtype)
        return MaskedChunk(means, valid[crop])

    def normalize_values(self, values: Array, pixel_format: PixelFormat) -> Array:
        """Return the rows of `values`, converted to physical units and scaled to norm 1."""
        if not self.normalize:
            return values
        from kmeans_dask.kernels.jit import make_static_band_count
        from kmeans_dask.kernels.preprocessing import normalize_rows

        band_count = values.shape[1]
        scales, offsets = np.array(pixel_format.scaling or [(1, 0)] * band_count, float).T.copy()
        result = np.empty(values.shape, np.float32)
        normalize_rows(
            as_kernel_input(values),
            make_static_band_count(band_count),
            scales,
            offsets,
            self.normalize == "sum",
            1 / _NORMALIZATION_STEP,
            result,
        )
        return result

    def _copy_valid_bands(
        self, chunk: MaskedChunk, band_count: int, *, compact: bool
    ) -> tuple[Array, Array]:
        """Return rows of floats with NaN in missing bands, and which pixels have `min_bands`."""
        from kmeans_dask.kernels.missing_bands import copy_valid_bands

        values = as_kernel_input(chunk.values).reshape(-1, chunk.values.shape[-1])
        valid = np.True_ if chunk.valid is None else chunk.valid.reshape(len(values), -1)
        valid = np.broadcast_to(np.atleast_2d(valid)[:, :band_count], (len(values), band_count))
        rows = np.empty(valid.shape, np.result_type(values.dtype, np.float32))
        is_selected = np.empty(len(values), bool)
        row_count = copy_valid_bands(values, valid, self.min_bands or 0, compact, rows, is_selected)
        return rows[:row_count], is_selected


NO_PREPROCESSING = Preprocessing()
