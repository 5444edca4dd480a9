"""Encode labels as TIFF samples: indices into a colour table, or pixel values."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TIFF

from kmeans_dask.core.pixels import Array
from kmeans_dask.io import icc
from kmeans_dask.io.formats.base_writer import LabelEncoding
from kmeans_dask.io.formats.image.png.encoding import deflate_strip, join_strips, make_scanlines
from kmeans_dask.io.geo.band_metadata import make_band_tags, make_class_name_tag, make_nodata_tag
from kmeans_dask.io.geo.tiff_tags import SHORT, UNDEFINED, Tag, make_tag
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.io.nodata import choose_nodata_value

_DEFLATE_LEVEL = 5
_SAMPLE_FORMATS = {"u": SAMPLEFORMAT.UINT, "i": SAMPLEFORMAT.INT, "f": SAMPLEFORMAT.IEEEFP}


@dataclass(frozen=True)
class SampleEncoding:
    """The sample format of one TIFF output."""

    label_encoding: LabelEncoding
    is_indexed: bool
    bit_depth: int
    nodata: float | None
    is_rgb: bool = False
    """Whether the first three samples are red, green and blue."""

    @classmethod
    def from_label_encoding(
        cls, encoding: LabelEncoding, metadata: Metadata, *, byte_aligned: bool
    ) -> Self:
        """Choose the smallest lossless format. `byte_aligned` excludes depths below 8 bits."""
        if encoding.command == "segment":
            return cls(encoding, True, 8 * encoding.index_dtype.itemsize, 0)
        pixel_format = encoding.format
        # A colour table can store neither alpha nor a scale and offset.
        if (
            pixel_format.color
            and pixel_format.dtype == "uint8"
            and encoding.entry_count <= 256
            and not (pixel_format.alpha or metadata.is_scaled)
        ):
            bit_depth = 8 if byte_aligned else encoding.index_bits
            nodata_index = encoding.n_clusters if encoding.has_nodata else None
            return cls(encoding, True, bit_depth, nodata_index)
        nodata = None
        # GDAL masks by alpha only in images of 2 or 4 bands, with 8 or 16 bits.
        is_masked_by_alpha = (
            pixel_format.alpha
            and pixel_format.bands in (2, 4)
            and pixel_format.dtype in ("uint8", "uint16")
        )
        if encoding.has_nodata and not is_masked_by_alpha:
            values = encoding.values.astype(pixel_format.dtype)
            if (nodata := choose_nodata_value(values, metadata.nodata)) is None:
                encoding = _widen_format_for_nodata(encoding)
                return cls.from_label_encoding(encoding, metadata, byte_aligned=byte_aligned)
        is_rgb = pixel_format.color == "rgb" or metadata.starts_with_rgb
        return cls(encoding, False, 8 * np.dtype(pixel_format.dtype).itemsize, nodata, is_rgb)

    @property
    def band_count(self) -> int:
        return 1 if self.is_indexed else self.label_encoding.format.bands

    @property
    def dtype(self) -> np.dtype[np.generic]:
        encoding = self.label_encoding
        return encoding.index_dtype if self.is_indexed else np.dtype(encoding.format.dtype)

    @property
    def is_measurement(self) -> bool:
        """Whether the samples are measured values, not indices, colours or alpha."""
        pixel_format = self.label_encoding.format
        return not (self.is_indexed or self.is_rgb or pixel_format.color or pixel_format.alpha)

    def encode_labels(self, labels: Array, alpha: Array | None) -> Array:
        """Return the samples of `labels`, with the bands on a new last axis."""
        if self.is_indexed:
            return self.label_encoding.encode_indices(labels)[..., None]
        return self.label_encoding.render_values(labels, alpha, self.nodata or 0)

    def compress_tile(self, tile: Array, padding_row_count: int) -> bytes:
        """Deflate `tile` and its padding. A predictor would enlarge data of few distinct values."""
        if self.bit_depth < 8:
            # TIFF packs bits as PNG does, but has no filter byte.
            tile = make_scanlines(tile[..., 0], self.bit_depth)[:, 1:]
        little_endian = tile.astype(tile.dtype.newbyteorder("<"), copy=False)
        data, padding_size = little_endian.tobytes(), padding_row_count * tile[0].nbytes
        if padding_size > len(data):  # Compressing the same padding again would dominate.
            strip = deflate_strip(np.frombuffer(data, np.uint8))
            return b"".join(join_strips([strip, _deflate_zeros(padding_size)]))
        return bytes(imagecodecs.deflate_encode(data + bytes(padding_size), _DEFLATE_LEVEL))

    def make_layout_tags(self, samples_per_pixel: int) -> Iterator[Tag]:
        """Yield the tags that the IFD of every pyramid level needs."""
        photometric, extra_types = PHOTOMETRIC.PALETTE, []
        if not self.is_indexed:
            has_alpha = self.label_encoding.format.alpha
            photometric = PHOTOMETRIC.RGB if self.is_rgb else PHOTOMETRIC.MINISBLACK
            unspecified_count = samples_per_pixel - (3 if self.is_rgb else 1) - has_alpha
            extra_types = [EXTRASAMPLE.UNSPECIFIED] * unspecified_count
            extra_types += [EXTRASAMPLE.UNASSALPHA] * has_alpha
        tag_values: dict[str, Sequence[int] | Array] = {
            "BitsPerSample": [self.bit_depth] * samples_per_pixel,
            "Compression": [COMPRESSION.ADOBE_DEFLATE],
            "PhotometricInterpretation": [photometric],
            "SamplesPerPixel": [samples_per_pixel],
            "PlanarConfiguration": [1],
            "ColorMap": self._make_color_table() if self.is_indexed else [],
            "ExtraSamples": extra_types,
            "SampleFormat": [_SAMPLE_FORMATS[self.dtype.kind]] * samples_per_pixel,
        }
        for name, values in tag_values.items():
            if len(values):
                yield make_tag(TIFF.TAGS[name], SHORT, values)
        if self.nodata is not None:
            yield make_nodata_tag(self.nodata)

    def make_metadata_tags(self, metadata: Metadata) -> Iterator[Tag]:
        """Yield the ICC profile, band names and scales, if they apply to the output's samples."""
        pixel_format = self.label_encoding.format
        if self.label_encoding.command == "segment":
            if names := self.label_encoding.names:
                yield make_class_name_tag(names, self.label_encoding.colors)
            return
        if profile := pixel_format.icc:
            if self.is_indexed and pixel_format.color == "grey":
                profile = icc.gray_to_rgb_profile(profile)  # A colour table is always RGB.
            yield make_tag(TIFF.TAGS["InterColorProfile"], UNDEFINED, profile)
        if self.band_count == pixel_format.bands:
            has_color_model = pixel_format.color is not None
            yield from make_band_tags(metadata, self.band_count, has_color_model=has_color_model)

    def _make_color_table(self) -> Array:
        """Return the (3, 2 ** bit_depth) uint16 value of the ColorMap tag."""
        encoding = self.label_encoding
        table = np.zeros((1 << self.bit_depth, 3), np.uint16)
        if encoding.command == "segment":
            table[1 : encoding.n_clusters + 1] = encoding.colors[:, :3]
        else:
            table[: encoding.n_clusters] = encoding.values
        return table.T * 257


@functools.lru_cache(maxsize=32)
def _deflate_zeros(byte_count: int) -> bytes:
    return deflate_strip(np.zeros(byte_count, np.uint8))


def _widen_format_for_nodata(encoding: LabelEncoding) -> LabelEncoding:
    """Add alpha to colours, or widen the dtype of measurements, when no value is unused."""
    pixel_format, dtype = encoding.format, np.dtype(encoding.format.dtype)
    if pixel_format.color and dtype.kind == "u" and not pixel_format.alpha:
        return encoding.with_alpha()
    wider_dtype = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}").name
    return replace(encoding, format=replace(pixel_format, dtype=wider_dtype))
