"""Text palette formats: GIMP's .gpl, and lists of hex colours."""

import re
from collections.abc import Iterator

import numpy as np

from kmeans_dask.core.pixels import Array
from kmeans_dask.settings import parse_hex_color

_GIMP_HEADER = re.compile(r"\s*GIMP Palette", re.IGNORECASE)
_GIMP_FIELD = re.compile(r"#|[A-Za-z ]+:|GIMP Palette$", re.IGNORECASE)
_GIMP_ALPHA = re.compile(r"^\s*Channels:\s*RGBA", re.IGNORECASE | re.MULTILINE)
_PAINT_NET_HEADER = re.compile(r"^\s*;.*paint\.net", re.IGNORECASE | re.MULTILINE)

_COMMENT = re.compile(
    r"^;.*|//.*|/\*.*?\*/|#(?!\w).*|#(?![0-9a-f]+\b|[0-9a-f]{5})[^\W\d]+ +[^\W\d].*"
)
_HEADING = re.compile(r"hex|colou?r|palette")
_WORD = re.compile(r"#?\w+")
_COLOR = re.compile(r"(#|0x)?([0-9a-f]{3,4}|[0-9a-f]{6}|[0-9a-f]{8})")
# Also matches mistyped colours, so that they are reported, but not names such as 'bed' or '500'.
_COLOR_CANDIDATE = re.compile(r"#\w+|0x\w+|[0-9a-f]{6,}|(?=\w{5})(?=\w*\d)[0-9a-fo]*\w?[0-9a-fo]*")
_AMBIGUOUS_MESSAGE = "{!r}, which could be a number or a colour; write colours as #rrggbb"


def parse_colors(text: str) -> Array:
    """Return the RGBA colours in `text`, or raise a `ValueError` that names the invalid line."""
    lines = [line.strip() for line in text.splitlines()]
    if _GIMP_HEADER.match(text):
        colors = list(_parse_gimp_lines(lines, 4 if _GIMP_ALPHA.search(text) else 3))
    else:
        colors = _parse_hex_lines(lines, is_alpha_first=bool(_PAINT_NET_HEADER.search(text)))
    rgba = b"".join(color.ljust(4, b"\xff") for color in colors)
    return np.frombuffer(rgba, np.uint8).reshape(-1, 4)


def encode_hex_list(colors: Array) -> bytes:
    """Encode 8-bit `colors` as one #rrggbb or #rrggbbaa per line."""
    return "".join(f"#{color.tobytes().hex()}\n" for color in colors).encode()


def encode_gimp_palette(colors: Array, title: str) -> bytes:
    """Encode 8-bit `colors` as a GIMP palette named `title`."""
    lines = ["GIMP Palette", f"Name: {' '.join(title.split())}"]
    if colors.shape[1] == 4:
        lines.append("Channels: RGBA")  # Aseprite's extension
    lines.append("#")
    for color in colors:
        lines.append(" ".join(f"{value:3}" for value in color) + f"\t#{color.tobytes().hex()}")
    return "\n".join([*lines, ""]).encode(errors="replace")


def _parse_gimp_lines(lines: list[str], band_count: int) -> Iterator[bytes]:
    for line_number, line in enumerate(lines, 1):
        if not line or _GIMP_FIELD.match(line):
            continue
        values = re.split(r"[\s,;]+", line)[:band_count]
        if sum(value.isdecimal() and int(value) < 256 for value in values) < band_count:
            raise ValueError(
                f"line {line_number} has {line[:40]!r}, not {band_count} numbers from 0 to 255"
            )
        yield bytes(map(int, values))


def _parse_hex_lines(lines: list[str], is_alpha_first: bool) -> list[bytes]:
    colors: list[bytes] = []
    for line_number, line in enumerate(lines, 1):
        line = _COMMENT.sub("", line.lower())
        words = _WORD.findall(line)
        try:
            if any(map(_COLOR_CANDIDATE.fullmatch, words)):
                words = _remove_color_names(words)
            elif not words or _HEADING.search(line) or (not colors and _is_title(words)):
                continue
            colors += [_parse_hex_word(word, is_alpha_first) for word in words]
        except ValueError as error:
            raise ValueError(f"line {line_number} has {error}") from None
    return colors


def _is_title(words: list[str]) -> bool:
    """Return whether `words` can be skipped: 'red' or 'rgb(1, 2, 3)' would be a lost colour."""
    from PIL.ImageColor import colormap

    word = words[0]
    is_color = _COLOR.fullmatch(word) or word in colormap or word.startswith(("rgb", "hsl"))
    return not (is_color or word.isdecimal())


def _remove_color_names(words: list[str]) -> list[str]:
    """Keep only the colours: '#b00 dark red 500' has one, and 'bb0000 fff' has two."""
    if not any(word[0] == "#" for word in words):
        is_list = all(map(_COLOR.fullmatch, words))
        return [word for word in words if is_list or _COLOR_CANDIDATE.fullmatch(word)]
    for word in words:
        if re.fullmatch(r"[1-9]\d{5}", word):
            raise ValueError(_AMBIGUOUS_MESSAGE.format(word))
    return [word for word in words if re.fullmatch(r"#\w+|[0-9a-f]{6}", word)]


def _parse_hex_word(word: str, is_alpha_first: bool) -> bytes:
    if not (match := _COLOR.fullmatch(word)):
        raise ValueError(f"{word[:40]!r}, not a colour such as #ff8800")
    prefix, digits = match.groups()
    if len(digits) == 8 and is_alpha_first:
        digits = digits[2:] + digits[:2]
    elif len(digits) in (4, 8) and prefix != "#":
        raise ValueError(f"{word!r}, whose opacity could be first or last; write #rrggbbaa")
    elif len(digits) == 3 and not prefix and digits.isdecimal() and len(set(digits)) > 1:
        raise ValueError(_AMBIGUOUS_MESSAGE.format(word))
    return parse_hex_color(digits)
