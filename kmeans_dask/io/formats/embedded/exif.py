"""Exif: the tags that affect the pixels, and the allow-list of those that an output keeps."""

import io
import struct
from dataclasses import dataclass, field

from kmeans_dask.io.formats.embedded.ifd import IfdReader, append_ifd, swap_bytes
from kmeans_dask.io.formats.embedded.privacy import contains_coordinates
from kmeans_dask.io.geo.tiff_tags import ASCII, LONG, RATIONAL, Tag
from kmeans_dask.settings import ReadOptions

TEXT_TAGS = {"Title": 269, "Description": 270, "Author": 315, "Copyright": 33432}
"""By PNG keyword."""
SOFTWARE_TAG = 305

_IMAGE_TAGS = {
    269: "DocumentName", 270: "ImageDescription", 271: "Make", 272: "Model", 285: "PageName",
    305: "Software", 306: "DateTime", 315: "Artist", 18246: "Rating", 18249: "RatingPercent",
    32781: "ImageID", 33432: "Copyright", 36867: "DateTimeOriginal", 40091: "XPTitle",
    40092: "XPComment", 40093: "XPAuthor", 40094: "XPKeywords", 40095: "XPSubject",
    42016: "ImageUniqueID",
}  # fmt: skip
_PHOTO_TAGS = {
    33434: "ExposureTime", 33437: "FNumber", 34850: "ExposureProgram",
    34852: "SpectralSensitivity", 34855: "ISOSpeedRatings", 34864: "SensitivityType",
    34865: "StandardOutputSensitivity", 34866: "RecommendedExposureIndex", 34867: "ISOSpeed",
    36864: "ExifVersion", 36867: "DateTimeOriginal", 36868: "DateTimeDigitized",
    36880: "OffsetTime", 36881: "OffsetTimeOriginal", 36882: "OffsetTimeDigitized",
    37377: "ShutterSpeedValue", 37378: "ApertureValue", 37379: "BrightnessValue",
    37380: "ExposureBiasValue", 37381: "MaxApertureValue", 37382: "SubjectDistance",
    37383: "MeteringMode", 37384: "LightSource", 37385: "Flash", 37386: "FocalLength",
    37393: "ImageNumber", 37510: "UserComment", 37520: "SubSecTime", 37521: "SubSecTimeOriginal",
    37522: "SubSecTimeDigitized", 40960: "FlashpixVersion",
    41483: "FlashEnergy", 41493: "ExposureIndex",
    41495: "SensingMethod", 41728: "FileSource", 41729: "SceneType", 41985: "CustomRendered",
    41986: "ExposureMode", 41987: "WhiteBalance", 41988: "DigitalZoomRatio",
    41989: "FocalLengthIn35mmFilm", 41990: "SceneCaptureType", 41991: "GainControl",
    41992: "Contrast", 41993: "Saturation", 41994: "Sharpness", 41996: "SubjectDistanceRange",
    42016: "ImageUniqueID", 42032: "CameraOwnerName", 42034: "LensSpecification",
    42035: "LensMake", 42036: "LensModel", 42038: "ImageTitle", 42039: "Photographer",
    42040: "ImageEditor", 42041: "CameraFirmware", 42042: "RAWDevelopingSoftware",
    42043: "ImageEditingSoftware", 42044: "MetadataEditingSoftware", 42080: "CompositeImage",
}  # fmt: skip
KEPT_TAG_NAMES = frozenset(
    [*_IMAGE_TAGS.values(), *_PHOTO_TAGS.values(), "PhotographicSensitivity"]
)
"""The names of the allowed tags, as XMP and ImageMagick's PNG keywords spell them."""

_ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT = 274, 282, 283, 296
_PHOTO_IFD, _GPS_IFD, _INTEROPERABILITY_IFD = 34665, 34853, 40965
_USER_COMMENT, _COLOR_SPACE, _INTEROPERABILITY_INDEX = 37510, 40961, 1
_SRGB, _ADOBE_RGB = 1, 2  # 2 is not in the standard, but some cameras write it.
_GPS_TAGS = range(32)
_PARSED_IMAGE_TAGS = {_ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT}.union(
    _IMAGE_TAGS, (_PHOTO_IFD, _GPS_IFD)
)
_PARSED_PHOTO_TAGS = {*_PHOTO_TAGS, _COLOR_SPACE, _INTEROPERABILITY_IFD}
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_UNICODE_PREFIX = b"UNICODE\0"

type _Tags = dict[int, Tag]


@dataclass(frozen=True)
class Exif:
    """The known tags of each IFD, by code. Thumbnails and maker notes are never read."""

    image: _Tags = field(default_factory=dict)
    photo: _Tags = field(default_factory=dict)
    gps: _Tags = field(default_factory=dict)
    interoperability: _Tags = field(default_factory=dict)

    @property
    def orientation(self) -> int:
        return _get_integer(self.image, _ORIENTATION) or 1

    @property
    def dpi(self) -> tuple[float, float] | None:
        scale = _UNITS_PER_INCH.get(_get_integer(self.image, _RESOLUTION_UNIT) or 2)
        x, y = (_get_ratio(self.image, code) for code in (_X_RESOLUTION, _Y_RESOLUTION))
        return (x * scale, (y or x) * scale) if scale and x else None

    @property
    def is_adobe_rgb(self) -> bool:
        """Whether the colour space is Adobe RGB, which the DCF standard marks as 'R03'."""
        color_space = _get_integer(self.photo, _COLOR_SPACE)
        index = _get_bytes(self.interoperability, _INTEROPERABILITY_INDEX)
        return color_space == _ADOBE_RGB or (color_space != _SRGB and index.startswith(b"R03"))

    @property
    def text(self) -> dict[str, str]:
        """The captions and credits by PNG keyword. Those that are not UTF-8 stay in Exif only."""
        values = {
            keyword: _get_bytes(self.image, code).decode(errors="replace")
            for keyword, code in TEXT_TAGS.items()
        }
        return {keyword: text for keyword, text in values.items() if "\ufffd" not in text}

    def select_tags(self, options: ReadOptions) -> list[Tag]:
        """Return the tags of an output's first IFD, with the other IFDs nested."""
        tags, photo_tags = [], []
        if not options.strip:
            tags = [tag for code, tag in self.image.items() if code in _IMAGE_TAGS]
            photo_tags = [tag for code, tag in self.photo.items() if code in _PHOTO_TAGS]
        comment = _get_bytes(self.photo, _USER_COMMENT).replace(b"\0", b"").decode("latin-1")
        if not options.keep_gps and contains_coordinates(comment):
            photo_tags = [tag for tag in photo_tags if tag[0] != _USER_COMMENT]
        nested = {_PHOTO_IFD: photo_tags, _GPS_IFD: [*self.gps.values()] * options.keep_gps}
        tags = [tag for tag in tags if tag[1] != ASCII or tag[3].strip(b"\0 ")]
        return tags + [(code, LONG, 1, ifd) for code, ifd in nested.items() if ifd]


def parse_exif(data: bytes) -> Exif:
    """Parse an Exif block. Editors often write corrupt ones, so invalid parts are skipped."""
    while data.startswith(b"Exif\0\0"):
        data = data[6:]
    if len(data) < 8 or not (byte_order := _BYTE_ORDERS.get(data[:2])):
        return Exif()
    reader = IfdReader(io.BytesIO(data), len(data), byte_order)
    return read_exif(reader, struct.unpack_from(f"{byte_order}I", data, 4)[0])


def read_exif(reader: IfdReader, offset: int) -> Exif:
    """Read the image IFD at `offset`, and the IFDs to which it points."""
    image = reader.read_tags(offset, _PARSED_IMAGE_TAGS)
    photo = reader.read_tags(_get_integer(image, _PHOTO_IFD), _PARSED_PHOTO_TAGS)
    comment = _get_bytes(photo, _USER_COMMENT)
    if reader.byte_order == ">" and comment.startswith(_UNICODE_PREFIX):
        # This UTF-16 text has the byte order of the file.
        comment = _UNICODE_PREFIX + swap_bytes(comment.removeprefix(_UNICODE_PREFIX), 2)
        photo[_USER_COMMENT] = (*photo[_USER_COMMENT][:2], len(comment), comment)
    return Exif(
        image,
        photo,
        reader.read_tags(_get_integer(image, _GPS_IFD), _GPS_TAGS),
        reader.read_tags(_get_integer(photo, _INTEROPERABILITY_IFD), [_INTEROPERABILITY_INDEX]),
    )


def encode_exif(tags: list[Tag]) -> bytes:
    """Return the Exif block of `tags`; empty if there are none."""
    if not tags:
        return b""
    file = io.BytesIO()
    file.write(bytes(8))
    offset = append_ifd(file, tags)
    return b"II" + struct.pack("<HI", 42, offset) + file.getvalue()[8:]


def _get_bytes(tags: _Tags, code: int) -> bytes:
    return tags[code][3] if code in tags else b""


def _get_integer(tags: _Tags, code: int) -> int:
    """Return the single value of a tag, or 0."""
    return int.from_bytes(tags[code][3], "little") if code in tags and tags[code][2] == 1 else 0


def _get_ratio(tags: _Tags, code: int) -> float:
    if code not in tags or tags[code][1] != RATIONAL:
        return _get_integer(tags, code)
    numerator, denominator = struct.unpack_from("<2I", tags[code][3])
    return float(denominator and numerator / denominator)
