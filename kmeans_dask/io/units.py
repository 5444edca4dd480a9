"""Units of length and time, under the symbols of OME-XML and the names of OME-Zarr."""

import contextlib

_UNIT_NAMES = {
    "µm": "micrometer", "nm": "nanometer", "mm": "millimeter", "cm": "centimeter", "m": "meter",
    "km": "kilometer", "pm": "picometer", "Å": "angstrom", "in": "inch", "ft": "foot",
    "s": "second", "ms": "millisecond", "µs": "microsecond", "ns": "nanosecond", "min": "minute",
    "h": "hour", "d": "day",
}  # fmt: skip
_UNIT_SYMBOLS = {name: symbol for symbol, name in _UNIT_NAMES.items()}
_ALIASES = dict.fromkeys(["micron", "um", "μm", "\\u00b5m"], "µm") | {
    "sec": "s", "msec": "ms", "feet": "ft", "us survey foot": "ft", "us survey feet": "ft",
}  # fmt: skip
_METERS_PER_UNIT = {
    "angstrom": 1e-10, "picometer": 1e-12, "nanometer": 1e-9, "micrometer": 1e-6,
    "millimeter": 1e-3, "centimeter": 1e-2, "inch": 0.0254, "foot": 0.3048, "meter": 1.0,
    "kilometer": 1e3,
}  # fmt: skip


def get_unit_name(text: str) -> str | None:
    """Return the OME-Zarr name of a unit's symbol, alias or plural; None if it is unknown."""
    word = text.strip().lower().replace("_", " ").replace("metre", "meter")
    word = word.removesuffix("s") if len(word) > 3 else word
    if word in _UNIT_SYMBOLS:
        return word
    return _UNIT_NAMES.get(_ALIASES.get(word, text.strip()))


def get_unit_symbol(text: str | None) -> str | None:
    """Return the OME-XML symbol of a unit; None if it is unknown."""
    return _UNIT_SYMBOLS.get(get_unit_name(text or "") or "")


def get_unit_length(text: str) -> float | None:
    """Return the metres in a unit such as 'km' or '100 km'; None unless it is a known length."""
    multiplier = 1.0
    with contextlib.suppress(ValueError):
        number, unit = text.split(maxsplit=1)
        multiplier, text = float(number), unit
    length = _METERS_PER_UNIT.get(get_unit_name(text) or "")
    return length and multiplier * length


def is_microscopy_unit(text: str) -> bool:
    """Return whether a unit is a length of at most a millimetre."""
    return 0 < _METERS_PER_UNIT.get(get_unit_name(text) or "", 0) <= 1e-3
