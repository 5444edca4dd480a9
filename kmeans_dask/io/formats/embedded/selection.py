"""Selection of the embedded metadata that an output keeps, under `strip` and `keep_gps`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kmeans_dask.io.formats.embedded.exif import Exif, encode_exif
from kmeans_dask.io.formats.embedded.iptc import filter_iptc, parse_iptc_text
from kmeans_dask.io.formats.embedded.png_text import TextChunk, is_allowed_text
from kmeans_dask.io.metadata import Metadata
from kmeans_dask.settings import ReadOptions


def add_embedded_metadata(
    metadata: Metadata,
    options: ReadOptions,
    *,
    exif: Exif,
    xmp_packets: Sequence[bytes] = (),
    iptc: bytes = b"",
    text_chunks: Sequence[TextChunk] = (),
) -> Metadata:
    """Return `metadata` with the allowed parts of an input's blocks.

    In `text`, XMP overrides PNG text, then IPTC, `metadata.text` and Exif.
    """
    exif_block = encode_exif(exif.select_tags(options))
    if options.strip:
        return replace(metadata, text={}, exif=exif_block)
    xmp_text: Mapping[str, str]
    xmp, xmp_text = b"", {}
    if any(xmp_packets):
        from kmeans_dask.io.formats.embedded.xmp import filter_xmp

        xmp, xmp_text = filter_xmp(tuple(filter(None, xmp_packets)), options.keep_gps)
    text_chunks = [
        chunk
        for chunk in text_chunks
        if is_allowed_text(chunk.keyword, chunk.text, options.keep_gps)
    ]
    png_text: dict[str, str] = {}
    for _, _, keyword, value in text_chunks:  # A keyword may repeat.
        png_text[keyword] = f"{png_text.get(keyword, '')}\n{value}"
    return replace(
        metadata,
        text={
            keyword: stripped_value
            for source in (exif.text, metadata.text, parse_iptc_text(iptc), png_text, xmp_text)
            for keyword, value in source.items()
            if (stripped_value := value.replace("\0", " ").strip())
            and is_allowed_text(keyword, value, options.keep_gps)
        },
        exif=exif_block,
        xmp=xmp,
        iptc=filter_iptc(iptc, options.keep_gps),
        png_text_chunks=tuple((chunk.chunk_type, chunk.body) for chunk in text_chunks),
    )
