"""XMP: the allow-list of the properties that an output keeps, and the text fields among them."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from kmeans_dask.io.formats.embedded.exif import KEPT_TAG_NAMES
from kmeans_dask.io.formats.embedded.privacy import (
    is_descriptive_name,
    is_excluded_name,
    is_location_name,
)

# Other namespaces may hold a location or an image under any name, so they have an allow-list.
_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "xml": "http://www.w3.org/XML/1998/namespace",
    "dc": "http://purl.org/dc/elements/1.1/",
    "dcterms": "http://purl.org/dc/terms/",
    "cc": "http://creativecommons.org/ns#",
    "plus": "http://ns.useplus.org/ldf/xmp/1.0/",
    "prism": "http://prismstandard.org/namespaces/basic/2.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpidq": "http://ns.adobe.com/xmp/Identifier/qual/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "xmpMM": "http://ns.adobe.com/xap/1.0/mm/",
    "stEvt": "http://ns.adobe.com/xap/1.0/sType/ResourceEvent#",
    "stRef": "http://ns.adobe.com/xap/1.0/sType/ResourceRef#",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "pdf": "http://ns.adobe.com/pdf/1.3/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "MicrosoftPhoto": "http://ns.microsoft.com/photo/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "exifEX": "http://cipa.jp/exif/1.0/",
    "aux": "http://ns.adobe.com/exif/1.0/aux/",
    "drone-dji": "http://www.dji.com/drone-dji/1.0/",
    "pngText": "urn:kmeans-dask:png-text/",
}
_PREFIXES = {uri: prefix for prefix, uri in _NAMESPACES.items()}
# Development settings, and face regions in the original's coordinates.
_EDITOR_NAMESPACES = (
    "http://ns.adobe.com/camera-raw",
    "http://www.metadataworkinggroup.com/schemas/regions/",
    "http://ns.microsoft.com/photo/1.2/",
)
_DEVICE_PREFIXES = ("tiff", "exif", "exifEX", "aux", "drone-dji")
_DEVICE_PROPERTIES = KEPT_TAG_NAMES.union(
    ("Lens", "LensInfo", "Firmware", "OwnerName", "Fired", "Return", "Mode", "Function"),
    ("RedEyeMode",),
)
_TEXT_PROPERTIES = {
    "Copyright": "rights",
    "Description": "description",
    "Author": "creator",
    "Title": "title",
}
_INVALID_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_PACKET = (
    '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>'
    '<x:xmpmeta xmlns:x="adobe:ns:meta/">{}</x:xmpmeta><?xpacket end="w"?>'
)
_NAMESPACE_DECLARATION = re.compile(r"""xmlns:([A-Za-z][\w.-]*)\s*=\s*["']([^"']*)""")
_RDF, _ABOUT, _PARSE_TYPE = (
    f"{{{_NAMESPACES['rdf']}}}{name}" for name in ("RDF", "about", "parseType")
)


@functools.lru_cache(maxsize=4)  # A job reads each header several times.
def filter_xmp(packets: tuple[bytes, ...], keep_gps: bool) -> tuple[bytes, Mapping[str, str]]:
    """Merge the allowed properties of `packets`. Return them, and the text by PNG keyword."""
    roots = [root for packet in packets if (root := _parse_packet(packet)) is not None]
    text = {keyword: value for root in roots for keyword, value in _iter_text(root)}
    return _encode_packet(_copy_allowed_properties(roots, keep_gps), b"".join(packets)), text


def add_png_text(packet: bytes, text: Mapping[str, str]) -> bytes:
    """Return `packet` with the PNG `text`, for formats that have no other field for it."""
    root = _parse_packet(packet)
    rdf = _copy_allowed_properties([] if root is None else [root], keep_gps=True)
    description = SubElement(rdf, "rdf:Description", {"rdf:about": ""})
    entries = SubElement(SubElement(description, "pngText:Entries"), "rdf:Seq")
    for keyword, value in text.items():
        entry = SubElement(entries, "rdf:li", {"rdf:parseType": "Resource"})
        for name, content in (("pngText:Keyword", keyword), ("pngText:Text", value)):
            SubElement(entry, name).text = _INVALID_XML_CHARACTERS.sub(" ", content)
    return _encode_packet(rdf, packet)


def _parse_packet(packet: bytes) -> Element | None:
    try:
        return ElementTree.fromstring(packet[packet.find(b"<") : packet.rfind(b">") + 1])
    except ElementTree.ParseError, LookupError, ValueError:  # The last two: an unknown encoding.
        return None


def _iter_text(root: Element) -> Iterator[tuple[str, str]]:
    for entry in root.iterfind(".//pngText:Entries/*/*", _NAMESPACES):
        keyword = entry.findtext("pngText:Keyword", "", _NAMESPACES)
        yield keyword, entry.findtext("pngText:Text", "", _NAMESPACES)
    for keyword, name in _TEXT_PROPERTIES.items():
        if (element := root.find(f".//dc:{name}", _NAMESPACES)) is not None:
            items = [item.text or "" for item in element.iterfind(".//{*}li")]
            # Authors are a list; the other fields list translations, with the default first.
            yield keyword, "; ".join(items if keyword == "Author" else items[:1])


def _copy_allowed_properties(roots: Iterable[Element], keep_gps: bool) -> Element:
    """Return an rdf:RDF element with the allowed properties of `roots`."""
    rdf = Element("rdf:RDF")
    for root in roots:
        for source in next(root.iter(_RDF), ()):
            description = _copy_element(source, keep_gps, keeps_values=True, max_depth=32)
            description.tag = "rdf:Description"
            if len(description) or description.attrib.keys() - {_ABOUT}:
                rdf.append(description)
    return rdf


def _copy_element(source: Element, keep_gps: bool, keeps_values: bool, max_depth: int) -> Element:
    """Copy the allowed parts of `source`. Unless `keeps_values`, only its fields can be allowed."""
    element = Element(source.tag)
    for name, value in source.items():
        role = _classify_name(name, keep_gps)
        if role == "allowed" or (role == "syntax" and keeps_values):
            element.set(name, value)
    if keeps_values and not len(source):
        element.text = source.text
    for child in source if max_depth else ():
        role = _classify_name(child.tag, keep_gps)
        is_allowed = role == "allowed" or (role == "syntax" and keeps_values)
        if role != "dropped":
            copy = _copy_element(child, keep_gps, is_allowed, max_depth - 1)
            if is_allowed or len(copy) or copy.attrib:
                element.append(copy)
    if len(element) and _PARSE_TYPE in source.attrib:
        element.set(_PARSE_TYPE, source.attrib[_PARSE_TYPE])
    return element


@functools.lru_cache(maxsize=1024)
def _classify_name(
    qualified_name: str, keep_gps: bool
) -> Literal["allowed", "dropped", "syntax", "unknown"]:
    """Classify the name '{uri}name'. An unknown property is kept only for its allowed fields."""
    uri, name = _split_name(qualified_name)
    prefix = _PREFIXES.get(uri)
    if prefix in ("rdf", "xml"):
        return "syntax"
    if not uri or prefix == "pngText" or is_excluded_name(name) or name == "DocumentAncestors":
        return "dropped"
    if is_location_name(name):
        return "allowed" if keep_gps else "dropped"
    if prefix is None:
        if uri.startswith(_EDITOR_NAMESPACES):
            return "dropped"
        return "allowed" if is_descriptive_name(name) else "unknown"
    return "allowed" if prefix not in _DEVICE_PREFIXES or name in _DEVICE_PROPERTIES else "dropped"


def _split_name(qualified_name: str) -> tuple[str, str]:
    uri, _, name = qualified_name.removeprefix("{").rpartition("}")
    return uri, name


def _encode_packet(rdf: Element, source: bytes) -> bytes:
    """Serialize `rdf`. A namespace has its conventional prefix, or else the one in `source`."""
    if not len(rdf):
        return b""
    declarations = _NAMESPACE_DECLARATION.findall(source.decode(errors="replace"))
    prefixes = {uri: prefix for prefix, uri in declarations if prefix not in _NAMESPACES}
    prefixes |= _PREFIXES
    uris: dict[str, str] = {}

    def add_prefix(qualified_name: str) -> str:
        uri, name = _split_name(qualified_name)
        if uri:
            prefix = prefixes.get(uri, "ns")
        else:
            prefix, _, name = name.partition(":")
            uri = _NAMESPACES[prefix]
        while uris.setdefault(prefix, uri) != uri:
            prefix += "_"
        return f"{prefix}:{name}"

    for element in rdf.iter():
        element.tag = add_prefix(element.tag)
        element.attrib = {add_prefix(name): value for name, value in element.items()}
    rdf.attrib = {f"xmlns:{prefix}": uris[prefix] for prefix in sorted(uris.keys() - {"xml"})}
    return _PACKET.format(ElementTree.tostring(rdf, encoding="unicode")).encode()
