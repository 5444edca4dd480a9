"""Classification by name of the open-ended fields: XMP properties and PNG text keywords."""

import functools
import re

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LOCATION_PATTERN = re.compile(
    r"gps|latitude|longitude|altitude|location|geotag|coordinate"
    r"|\b(lat|lon|lng|geo|city|state|province|country|place|position|coverage|spatial)\b"
)
# Device identifiers, previews of the original pixels, and fields that the output invalidates.
_EXCLUDED_PATTERN = re.compile(
    r"serial|maker ?note|thumb|preview|orientation|subject (area|location)|image region"
    r"|(image|pixel [xy]) (width|height|length|dimension)|digest|icc|color (mode|space)"
)
_DESCRIPTIVE_PATTERN = re.compile(
    r"identifier|accession|inventory|catalog|shelf|barcode|signatur\b|call ?n(umber|o\b)"
    r"|\b(id|ids|uuid|guid|pid|ark|doi|urn|handle|isbn|issn|orcid)\b"
    r"|\b(object|item|asset|record|box|folder|reference|negative) ?(id|number|no|code)\b"
    r"|collection|institution|repository|fonds|provenance|rights|licen[cs]e|credit|attribution"
    r"|creator|author|artist|photographer|publisher|title|caption|description|keyword"
)
# The identifier of any of these identifies a device, a person or a place.
_IDENTIFIED_ENTITY_PATTERN = re.compile(
    r"camera|device|body|lens|sensor|scanner|instrument|drone|gimbal|battery|machine|host|user"
    r"|person|face|account|site|station|localit|region|address|geo|\b(rig|mac|cell|map)\b"
)
_CONTACT_PREFIXES = ("CiAdr", "Licensor")  # A rights holder's address is part of the credits.
_COORDINATE_PATTERN = re.compile(r"""(?i)(latitude|longitude|\blat|\blon|\blng)["'\s]*[:=>]""")


@functools.lru_cache(maxsize=1024)
def is_location_name(name: str) -> bool:
    """Return whether the field `name` states where the picture was taken."""
    return not name.startswith(_CONTACT_PREFIXES) and bool(
        _LOCATION_PATTERN.search(_split_words(name))
    )


@functools.lru_cache(maxsize=1024)
def is_excluded_name(name: str) -> bool:
    """Return whether the field `name` is omitted from every output."""
    return bool(_EXCLUDED_PATTERN.search(_split_words(name)))


def is_descriptive_name(name: str) -> bool:
    """Return whether a field of an unknown schema is an identifier, a credit or a caption."""
    words = _split_words(name)
    return bool(_DESCRIPTIVE_PATTERN.search(words)) and not _IDENTIFIED_ENTITY_PATTERN.search(words)


def contains_coordinates(text: str) -> bool:
    """Return whether `text` has a labelled coordinate, as in JSON or XML inside a comment."""
    return bool(_COORDINATE_PATTERN.search(text))


def _split_words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()
