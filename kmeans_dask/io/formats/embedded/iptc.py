"""IPTC's Information Interchange Model (IIM): a sequence of numbered datasets."""

import re
from collections.abc import Iterator

_DATASET_HEADER = re.compile(rb"\x1c([\x01-\x09])(.)(..)", re.DOTALL)
_PHOTOSHOP_RESOURCE = re.compile(rb"8BIM\x04\x04(.)", re.DOTALL)
_CHARACTER_SET, _UTF_8_MARKER = (1, 90), b"\x1b%G"
_APPLICATION_RECORD = 2
_KEYWORDS = {116: "Copyright", 120: "Description", 80: "Author", 5: "Title"}
_LOCATION_DATASETS = frozenset([26, 27, 90, 92, 95, 100, 101])
_DESCRIPTIVE_DATASETS = frozenset(
    [
        *(0, 3, 4, 5, 7, 8, 10, 12, 15, 20, 22, 25),  # Title, status, categories and keywords.
        *(30, 35, 37, 38, 40, 42, 45, 47, 50, 55, 60, 62, 63),  # Instructions and dates.
        *(65, 70, 75, 80, 85, 103, 105, 110, 115, 116, 118, 120, 121, 122, 135),  # Credits, text.
        *(184, 185, 186, 187, 188),  # Identifiers.
    ]
)


def filter_iptc(data: bytes, keep_gps: bool) -> bytes:
    """Return the allowed datasets of `data`, each unchanged; empty if there is none."""
    numbers = _DESCRIPTIVE_DATASETS | _LOCATION_DATASETS if keep_gps else _DESCRIPTIVE_DATASETS
    return b"".join(
        bytes([0x1C, record, number]) + len(value).to_bytes(2) + value
        for record, number, value in _iter_datasets(data)
        if (record, number) == _CHARACTER_SET
        or (record == _APPLICATION_RECORD and number in numbers)
    )


def parse_iptc_text(data: bytes) -> dict[str, str]:
    """Return the captions and credits by PNG keyword.

    Many programs write UTF-8 without its marker, so only invalid UTF-8 is taken as Latin-1.
    """
    datasets = list(_iter_datasets(data))
    is_marked = (*_CHARACTER_SET, _UTF_8_MARKER) in datasets
    values: dict[str, list[str]] = {}
    for record, number, value in datasets:
        if record == _APPLICATION_RECORD and number in _KEYWORDS:
            text = value.decode(errors="replace")
            if "\ufffd" in text and not is_marked:
                text = value.decode("latin-1")
            values.setdefault(_KEYWORDS[number], []).append(text)
    return {keyword: "; ".join(items) for keyword, items in values.items()}


def extract_iptc(resources: bytes) -> bytes:
    """Return the IPTC block among Photoshop's image `resources`; empty if there is none."""
    if not (match := _PHOTOSHOP_RESOURCE.search(resources)):
        return b""
    start = match.end() + (match[1][0] | 1) + 4  # After the padded name and the size.
    return resources[start : start + int.from_bytes(resources[start - 4 : start])]


def _iter_datasets(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the record, number and value of each dataset, skipping any bytes between them."""
    offset = 0
    while header := _DATASET_HEADER.search(data, offset):
        start, size = header.end(), int.from_bytes(header[3])
        if size & 0x8000:  # An extended dataset holds binary data, such as a preview.
            end = start + (size & 0x7FFF)
            offset = min(end + int.from_bytes(data[start:end]), len(data))
        else:
            offset = start + size
            yield header[1][0], header[2][0], data[start:offset]
