import pytest

from kmeans_dask.redaction import redact


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://KEY:se/cr+et@bucket/a.tif", "s3://bucket/a.tif"),
        ("s3://KEY:12/cr+et@bucket/a.tif", "s3://bucket/a.tif"),
        ("sftp://ann:p@ss@host:22/a.tif is truncated.", "sftp://host:22/a.tif is truncated."),
        ("https://token@host/a.tif", "https://host/a.tif"),
        ("https://host/a.tif?X-Amz-Signature=ab%2F&b=1: gone", "https://host/a.tif: gone"),
        ("url='https://u:p@host/a?sig=1'", "url='https://host/a'"),
        ("zip://a.tif::https://u:p@host/b.zip?sig=1", "zip://a.tif::https://host/b.zip"),
        (
            "https://host/my scans/a.tif?sig=1 is truncated",
            "https://host/my scans/a.tif is truncated",
        ),
        ("http://host:80/icon@2x.png", "http://host:80/icon@2x.png"),
        ("s3://bucket/icon@2x.png", "s3://bucket/icon@2x.png"),
        ("s3://bucket/b0?.tif", "s3://bucket/b0?.tif"),
        ("scans/a:b@c.tif?x=1", "scans/a:b@c.tif?x=1"),
    ],
)
def test_redact_removes_only_credentials(text, expected):
    assert redact(text) == expected
