"""The transform between pixel values and the features that are clustered."""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from kmeans_dask.core.pixels import Array, PixelFormat
from kmeans_dask.core.points import Points
from kmeans_dask.errors import InputError

SpaceName = Literal["rgb", "lab", "oklab"]

_LUMA_COEFFICIENTS = (0.299, 0.587, 0.114)  # ITU-R BT.601
# The alpha feature of an opaque pixel, in multiples of the range from black to white. This exceeds
# any colour distance, so an opaque pixel is nearer to any opaque centre than to a translucent one.
_OPAQUE_ALPHA_OFFSET = 8
# The colour weight of an opaque pixel relative to a transparent one: the largest that fits int16.
_OPAQUE_COLOR_WEIGHT = 16


@dataclasses.dataclass(frozen=True)
class FeatureSpace:
    """The feature space `name` for pixels of `format`.

    Integer values have integer features, so that their sums are exact.

    With alpha, the features are the colour's offset from mid-grey, weighted by alpha, and alpha
    itself. Their squared distance approximates the mean of the squared errors after compositing
    over black and over white.
    """

    format: PixelFormat
    name: SpaceName = "rgb"

    def __post_init__(self) -> None:
        is_color_image = self.format.color and self.format.dtype in ("uint8", "uint16")
        if self.name != "rgb" and not is_color_image:
            raise InputError(
                f"`space='{self.name}'` is for grey or RGB images of 8 or 16 bits, "
                f"but the input has {self.format}."
            )

    @functools.cached_property
    def peak(self) -> int | None:
        """The range of an integer dtype, or None for floats."""
        dtype = np.dtype(self.format.dtype)
        return None if dtype.kind == "f" else 2 ** (8 * dtype.itemsize) - 1

    @functools.cached_property
    def is_identity(self) -> bool:
        """Whether the features equal the pixel values."""
        return self.name == "rgb" and not self._is_alpha_weighted

    @property
    def grey_axis(self) -> Array:
        """The direction from black to white, in feature space."""
        return np.pad(self._white_features, (0, int(self.format.alpha)))

    @property
    def unit_length(self) -> float:
        """The feature distance of opaque pixels that differ by 1 in pixel value, Lab or Oklab."""
        weight = _OPAQUE_COLOR_WEIGHT if self._is_alpha_weighted else 1
        if self.name == "rgb":
            return weight
        from kmeans_dask.core.color.perceptual import get_unit_length

        return weight * get_unit_length(self._max_value, self.name)

    def transform_points(self, points: Points) -> Points:
        """Return `points` with their features computed from their values."""
        features = self.transform(points.values)
        if features is points.values:
            return points
        return dataclasses.replace(points, features=features)

    def transform(self, values: Array) -> Array:
        """Return the features of `values`, which are pixels or centres of shape (n, n_bands)."""
        if self.is_identity:
            is_64_bit_integer = values.dtype.kind != "f" and values.dtype.itemsize == 8
            return values.astype(np.float64) if is_64_bit_integer else values
        colors = self._encode_colors(values[:, : self._color_band_count])
        return self._weight_by_alpha(colors, values[:, -1]) if self._is_alpha_weighted else colors

    def inverse_transform(self, features: Array) -> Array:
        """Return the float64 pixel values of centres, given their `features`."""
        values = np.array(features, np.float64)
        colors = values[:, : self._color_band_count]
        if self._is_alpha_weighted:
            values[:, -1] = np.clip(values[:, -1] / self._alpha_scale, 0, self._max_value)
            weights = self._compute_color_weights(values[:, -1:])
            colors[:] = colors / weights + self._mid_grey_features
        if self.name != "rgb":
            from kmeans_dask.core.color.perceptual import decode_srgb

            colors[:] = decode_srgb(colors, self._max_value, self.name)
        elif self._is_alpha_weighted:
            colors[:] = colors.clip(0, self._max_value)
        return values

    def round_centers(self, centers: Array) -> Array:
        """Round `centers` to the nearest values of the pixels' dtype."""
        dtype = np.dtype(self.format.dtype)
        if dtype.kind == "f":
            return centers.astype(dtype)
        limits = np.iinfo(dtype)
        # In float64, the largest 64-bit integer rounds up to a value that is out of range.
        upper_bound = np.nextafter(limits.max, 0) if dtype.itemsize == 8 else limits.max
        return np.rint(centers).clip(limits.min, upper_bound).astype(dtype)

    def argsort_by_lightness(self, centers: Array) -> Array:
        """Return the indices that sort `centers` by luma if they are RGB, or else by band sum."""
        colors = centers[:, : self._color_band_count]
        if len(set(self.format.scaling)) > 1:
            colors = colors * np.array(self.format.scaling)[:, 0]
        if self.format.color == "rgb":
            colors = colors * _LUMA_COEFFICIENTS
        return np.lexsort((*centers.T[::-1], colors.sum(axis=1)))

    def _encode_colors(self, colors: Array) -> Array:
        if self.name == "rgb":
            return colors
        from kmeans_dask.core.color.perceptual import encode_srgb

        return encode_srgb(colors, self._max_value, self.name)

    def _weight_by_alpha(self, colors: Array, alpha: Array) -> Array:
        fits_int16 = self.name == "rgb" and self._max_value == 255
        dtype = np.float64 if alpha.dtype.kind == "f" else np.int16 if fits_int16 else np.int32
        features = np.empty((len(alpha), self.format.bands), dtype)
        translucent_rows = np.flatnonzero(alpha != self._max_value)
        translucent_alpha = alpha[translucent_rows].astype(np.float64)
        weights = self._compute_color_weights(translucent_alpha)
        for band, mid_grey in enumerate(self._mid_grey_features.tolist()):
            offsets = colors[:, band].astype(dtype) - mid_grey
            features[:, band] = offsets * _OPAQUE_COLOR_WEIGHT
            features[:, band][translucent_rows] = np.rint(offsets[translucent_rows] * weights)
        features[:, -1] = _OPAQUE_ALPHA_OFFSET * _OPAQUE_COLOR_WEIGHT * self._white_features[0]
        features[:, -1][translucent_rows] = translucent_alpha * self._alpha_scale
        return features

    def _compute_color_weights(self, alpha: Array) -> Array:
        """Return weights of at least 1, so that distinct colours stay distinct at any `alpha`."""
        weights: Array = 1 + (_OPAQUE_COLOR_WEIGHT - 1) * alpha / self._max_value
        return weights

    @property
    def _color_band_count(self) -> int:
        return self.format.bands - self.format.alpha

    @property
    def _is_alpha_weighted(self) -> bool:
        return self.format.has_opacity

    @property
    def _max_value(self) -> int:
        return self.peak or 1

    @functools.cached_property
    def _white_features(self) -> Array:
        white = np.full((1, self._color_band_count), float(self._max_value))
        return self._encode_colors(white).ravel()

    @functools.cached_property
    def _mid_grey_features(self) -> Array:
        return (self._white_features // 2).astype(np.int64)

    @functools.cached_property
    def _alpha_scale(self) -> int:
        """The factor that makes the range of alpha equal the distance from mid-grey to white."""
        return round(_OPAQUE_COLOR_WEIGHT * math.hypot(*self._white_features) / 2 / self._max_value)
