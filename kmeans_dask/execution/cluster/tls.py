"""A workaround that stops the error of one TLS connection from being raised on another.

With OpenSSL 3.4 and later, a broken pipe remains in the thread's error queue, and Python raises it
again from the next connection that has nothing to read. Dask would therefore drop a healthy worker
or client whenever a peer disconnected. See https://github.com/python/cpython/issues/148594.
"""

import contextlib
import functools
import ssl

from kmeans_dask.execution.cluster.private_api import add_tls_close_hook


@functools.cache
def patch_tls_error_queue() -> None:
    """Make this process clear OpenSSL's error queue whenever Dask closes a TLS connection."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    def clear_error_queue() -> None:
        # Python does not expose ERR_clear_error, but calls it when it rejects a cipher list.
        with contextlib.suppress(ssl.SSLError):
            context.set_ciphers("")

    add_tls_close_hook(clear_error_queue)


def dask_setup(_server: object) -> None:
    """Apply the patch in a scheduler that preloads this module. Dask calls this by name."""
    patch_tls_error_queue()
