"""Exif, XMP, IPTC and PNG text, from each input format into each output, read back with Pillow."""

import base64
import json
import zlib
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from PIL import Image, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

import kmeans_dask as kd
from kmeans_dask.io.formats.embedded.exif import encode_exif, parse_exif
from kmeans_dask.io.formats.embedded.iptc import filter_iptc, parse_iptc_text
from kmeans_dask.io.formats.embedded.xmp import filter_xmp
from kmeans_dask.io.formats.tiff import directory
from kmeans_dask.settings import ReadOptions

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
LATIN_1_ARTIST = "Zoë".encode("latin-1")
XMP_TEMPLATE = """<x:xmpmeta xmlns:x="adobe:ns:meta/">
<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:vendor="urn:vendor"
  xmlns:e="http://ns.adobe.com/exif/1.0/" xmlns:tiff="http://ns.adobe.com/tiff/1.0/"
  xmlns:aux="http://ns.adobe.com/exif/1.0/aux/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
  xmlns:ps="http://ns.adobe.com/photoshop/1.0/" xmlns:mm="http://ns.adobe.com/xap/1.0/mm/"
  xmlns:rights="http://ns.adobe.com/xap/1.0/rights/" {}</rdf:Description></rdf:RDF></x:xmpmeta>"""
XMP = XMP_TEMPLATE.format(
    """dc:identifier="KEPT-id" rights:WebStatement="KEPT-licence" e:GPSLatitude="LOCATION-xmp"
    aux:SerialNumber="DROPPED" tiff:Orientation="6" tiff:ImageWidth="12" vendor:p="DROPPED">
    <dc:subject><rdf:Bag><rdf:li>KEPT-海 &amp; sky</rdf:li></rdf:Bag></dc:subject>
    <xmp:Thumbnails><rdf:Alt><rdf:li>DROPPED</rdf:li></rdf:Alt></xmp:Thumbnails><!-- DROPPED -->
    <mm:Pantry><rdf:Bag><rdf:li ps:City="LOCATION-nested"/></rdf:Bag></mm:Pantry>"""
).encode()


def make_dataset(number, value, record=2):
    return bytes([0x1C, record, number]) + len(value).to_bytes(2) + value


IPTC = b"".join(
    make_dataset(*item)
    for item in [(25, b"KEPT-keyword"), (90, b"LOCATION-iptc"), (202, b"DROPPED")]
)
RESOURCES = b"8BIM\4\x0c\0\0\0\0\0\x08DROPPED." + b"8BIM\4\4\0\0" + len(IPTC).to_bytes(4) + IPTC
KEPT_MARKERS = ["KEPT-make", "KEPT-id", "KEPT-licence", "KEPT-海 &amp; sky", "KEPT-keyword"]
LOCATION_MARKERS = ["LOCATION-exif", "LOCATION-xmp", "LOCATION-nested", "LOCATION-iptc"]


def make_exif(byte_order=">"):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update({Base.Make: "KEPT-make", Base.Artist: LATIN_1_ARTIST, Base.Orientation: 6})
    exif[IFD.Exif] = {
        Base.DateTimeOriginal: "2001:02:03 04:05:06",
        Base.ExposureTime: 0.25,
        Base.ExifImageWidth: 12,
        Base.MakerNote: b"DROPPED",
        Base.BodySerialNumber: "DROPPED",
    }
    exif[IFD.GPSInfo] = {GPS.GPSMapDatum: "LOCATION-exif", GPS.GPSLatitude: (51.0, 30.0, 0.5)}
    return exif


def make_segment(marker, body):
    return bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2) + body


def write_input(path):
    image = Image.fromarray(PIXELS)
    if path.suffix == ".jpg":
        extra = make_segment(0xED, b"Photoshop 3.0\0" + RESOURCES)
        image.save(path, exif=make_exif(), xmp=XMP, extra=extra)
    elif path.suffix == ".tif":
        exif = make_exif("<")
        exif.update({Base.XMLPacket: XMP, Base.ImageResources: RESOURCES})
        image.save(path, exif=exif.tobytes())
    else:
        info = PngImagePlugin.PngInfo()
        for name, data in {"exif": make_exif().tobytes(), "xmp": XMP, "8bim": RESOURCES}.items():
            text = f"\n{name}\n{len(data):8}\n{data.hex()}\n"
            info.add_text(f"Raw profile type {name}", text, zip=True)
        image.save(path, pnginfo=info)
    return path


def read_all_metadata(path):
    """Return every byte of the output at `path`, with its metadata blocks decoded."""
    if path.suffix == ".zarr":
        data = (path / "zarr.json").read_bytes()
        [signature] = [item for item in json.loads(data)["attributes"].values() if "text" in item]
        blocks = [base64.b64decode(signature.get(key, "")) for key in ("exif", "xmp", "iptc")]
        return data + b"".join(blocks)
    with Image.open(path) as image:
        text = getattr(image, "text", {})
    profiles = [value.split("\n", 3)[3] for key, value in text.items() if key.startswith("Raw")]
    return path.read_bytes() + str(text).encode() + bytes.fromhex("".join(profiles))


def find_markers(path):
    data = read_all_metadata(path)
    markers = [*KEPT_MARKERS, *LOCATION_MARKERS, "DROPPED", "tiff:"]
    return [marker for marker in markers if marker.encode() in data]


@pytest.mark.parametrize("output_suffix", ["png", "tif", "zarr"])
@pytest.mark.parametrize("input_suffix", ["jpg", "png", "tif"])
def test_options_select_the_fields_of_each_output(tmp_path, input_suffix, output_suffix):
    source = write_input(tmp_path / f"in.{input_suffix}")
    located = tmp_path / f"located.{output_suffix}"
    for name, path, options, expected in [
        ("default", source, {}, KEPT_MARKERS),
        ("located", source, {"keep_gps": True}, KEPT_MARKERS + LOCATION_MARKERS),
        ("stripped", source, {"strip": True}, []),
        ("position", source, {"strip": True, "keep_gps": True}, ["LOCATION-exif"]),
        ("second", located, {}, KEPT_MARKERS),
        ("second-stripped", located, {"strip": True}, []),
    ]:
        kd.quantize(path, output := tmp_path / f"{name}.{output_suffix}", 2, **options)
        assert find_markers(output) == expected, name


@pytest.mark.parametrize("suffix", ["png", "tif", "big.tif"])
def test_exif_keeps_its_values_and_agrees_with_the_upright_output(tmp_path, monkeypatch, suffix):
    if suffix == "big.tif":
        monkeypatch.setattr(directory, "MAX_CLASSIC_TIFF_BYTES", 0)
    output = tmp_path / f"out.{suffix}"
    kd.quantize(write_input(tmp_path / "in.jpg"), output, 2, keep_gps=True)
    with Image.open(output) as image:
        exif = image.getexif()
        assert (image.size, exif.get(Base.Orientation)) == ((8, 12), None)
        assert exif.get_ifd(IFD.Exif) == {
            Base.DateTimeOriginal: "2001:02:03 04:05:06",
            Base.ExposureTime: 0.25,
        }
        assert exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (51, 30, 0.5)
        assert exif[Base.Artist].encode("latin-1") == LATIN_1_ARTIST
        description = ElementTree.fromstring(image.info["xmp"]).find(".//{*}Description")
        assert description.get("{http://purl.org/dc/elements/1.1/}identifier") == "KEPT-id"
        if suffix != "png":
            assert IptcImagePlugin.getiptcinfo(image)[2, 25] == b"KEPT-keyword"
            with tifffile.TiffFile(output) as file:
                assert file.pages.first.tags[Base.IPTCNAA].dtype == tifffile.DATATYPE.LONG


def test_big_endian_bigtiff_tags_are_read(tmp_path):
    tags = [(Base.Make, "s", 0, "Scanner company", True), (Base.Rating, "H", 1, 4, True)]
    tifffile.imwrite(tmp_path / "in.tif", PIXELS, bigtiff=True, byteorder=">", extratags=tags)
    kd.quantize(tmp_path / "in.tif", tmp_path / "out.png", 2)
    with Image.open(tmp_path / "out.png") as image:
        assert dict(image.getexif()) == {Base.Make: "Scanner company", Base.Rating: 4}


def test_extended_xmp_is_merged_and_filtered(tmp_path):
    packet = XMP_TEMPLATE.format('dc:source="KEPT-id" e:GPSLongitude="LOCATION-xmp">').encode()
    prefix = b"http://ns.adobe.com/xmp/extension/\0" + b"0" * 32 + len(packet).to_bytes(4)
    parts = [prefix + start.to_bytes(4) + packet[start : start + 400] for start in (400, 0)]
    extra = b"".join(make_segment(0xE1, part) for part in parts)
    Image.fromarray(PIXELS).save(tmp_path / "in.jpg", extra=extra)
    kd.quantize(tmp_path / "in.jpg", tmp_path / "out.png", 2)
    assert find_markers(tmp_path / "out.png") == ["KEPT-id"]


@pytest.mark.parametrize("keep_gps", [False, True])
def test_private_xmp_namespace_keeps_only_identifiers_and_credits(keep_gps):
    properties = """vendor:AccessionNumber="KEPT-1" vendor:CameraID="DROPPED" vendor:Data="DROPPED">
    <vendor:Shelfmark><rdf:Bag><rdf:li>KEPT-2</rdf:li></rdf:Bag></vendor:Shelfmark>
    <vendor:Values><rdf:Seq><rdf:li>DROPPED</rdf:li></rdf:Seq></vendor:Values>
    <vendor:Link rdf:resource="DROPPED"/>
    <vendor:Record rdf:parseType="Resource">
      <vendor:catalogNumber>KEPT-3</vendor:catalogNumber><vendor:SiteID>DROPPED</vendor:SiteID>
      <vendor:decimalLatitude>LOCATION</vendor:decimalLatitude></vendor:Record>
    <vendor:Other xmlns:vendor="urn:other" vendor:ObjectID="KEPT-4" vendor:x="DROPPED"/>"""
    packet, _ = filter_xmp((XMP_TEMPLATE.format(properties).encode(),), keep_gps)
    assert (b"DROPPED" in packet, b"LOCATION" in packet) == (False, keep_gps)
    assert b'vendor:AccessionNumber="KEPT-1"' in packet
    description = ElementTree.fromstring(packet).find(".//{*}Description")
    shelfmark, record, other = description
    assert shelfmark.findtext("{*}Bag/{*}li") == "KEPT-2"
    assert record.findtext("{urn:vendor}catalogNumber") == "KEPT-3"
    assert list(record.attrib.values()) == ["Resource"]
    assert other.attrib == {"{urn:other}ObjectID": "KEPT-4"}
    assert filter_xmp((packet,), keep_gps)[0] == packet


def test_png_text_survives_png_and_tiff_without_location(tmp_path):
    kept = {"Title": "海", "Accession no.": "1999 <é>", "exif:Model": "X1", "Opacity": "1"}
    dropped = {
        "exif:GPSLatitude": "51/1",
        "exif:MakerNote": "1, 2",
        "exif:Orientation": "6",
        "Location": "Harbour",
        "Comment": '{"latitude": 51.5}',
        "Raw profile type app2": "\napp2\n1\n00",
    }
    info = PngImagePlugin.PngInfo()
    for keyword, text in (kept | dropped).items():
        info.add_text(keyword, text)
    Image.fromarray(PIXELS).save(tmp_path / "in.png", pnginfo=info)
    for source, output in [("in.png", "a.png"), ("in.png", "b.tif"), ("b.tif", "c.png")]:
        kd.quantize(tmp_path / source, tmp_path / output, 2)
    for name in ("a.png", "c.png"):
        with Image.open(tmp_path / name) as image:
            assert image.text == kept


def test_png_text_chunks_are_copied_unchanged(tmp_path):
    chunks = [
        (b"tEXt", "Author\0Zoë".encode()),
        (b"tEXt", b"Author\0Ann"),
        (b"iTXt", b"Title\0\1\0de\0Titel\0" + zlib.compress(b"Meer")),
    ]
    info = PngImagePlugin.PngInfo()
    for chunk in chunks:
        info.add(*chunk)
    Image.fromarray(PIXELS).save(tmp_path / "in.png", pnginfo=info)
    kd.quantize(tmp_path / "in.png", tmp_path / "out.png", 2)
    data = (tmp_path / "out.png").read_bytes()
    assert [data.count(chunk_type + body) for chunk_type, body in chunks] == [1, 1, 1]


@pytest.mark.parametrize(
    ("marker", "encoding"),
    [(b"", "latin-1"), (b"", "utf-8"), (make_dataset(90, b"\x1b%G", record=1), "utf-8")],
)
def test_iptc_text_is_decoded_and_copied_unchanged(marker, encoding):
    data = marker + make_dataset(80, "Zoë".encode(encoding)) + make_dataset(80, b"Ann")
    assert parse_iptc_text(data) == {"Author": "Zoë; Ann"}
    assert filter_iptc(data, keep_gps=False) == data


def test_unicode_user_comment_follows_the_byte_order():
    exif = make_exif(">")
    exif[IFD.Exif] = {Base.UserComment: b"UNICODE\0" + "海".encode("utf-16-be")}
    block = encode_exif(parse_exif(exif.tobytes()).select_tags(ReadOptions()))
    (result := Image.Exif()).load(block)
    assert block.startswith(b"II")
    assert result.get_ifd(IFD.Exif)[Base.UserComment][8:].decode("utf-16-le") == "海"


def test_corrupt_blocks_never_raise():
    rng, exif_block = np.random.default_rng(0), make_exif().tobytes()

    def corrupt_block(block):
        data = np.frombuffer(block, np.uint8).copy()
        data[rng.integers(len(data), size=3)] = rng.integers(256, size=3)
        return data[: rng.integers(2 * len(data))].tobytes()

    for _ in range(1000):
        exif = parse_exif(corrupt_block(exif_block))
        assert exif.dpi is None or min(exif.dpi) > 0
        assert b"LOCATION-exif" not in encode_exif(exif.select_tags(ReadOptions()))
        assert len(filter_iptc(corrupt_block(IPTC), keep_gps=False)) <= len(IPTC)
        assert b"DROPPED" not in filter_xmp((corrupt_block(XMP),), False)[0]
