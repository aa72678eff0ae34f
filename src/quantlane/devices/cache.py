"""The on-disk cache of compiled kernels. Any I/O error or corruption is a cache miss."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

from quantlane.paths import get_cache_directory, replace_atomically


def load_or_compile(key: str, compile_binary: Callable[[], bytes]) -> bytes:
    """Return the cached binary for `key`, calling `compile_binary` on a miss.

    `key` must include everything that affects the binary: source, compiler and options.
    """
    key_digest = hashlib.sha256(key.encode()).hexdigest()
    path = get_cache_directory() / "kernels" / key_digest

    def compute_checksum(binary: bytes) -> bytes:
        return hashlib.sha256(key_digest.encode() + binary).digest()

    with suppress(OSError):
        file_contents = path.read_bytes()
        if file_contents[:32] == compute_checksum(file_contents[32:]):
            return file_contents[32:]
    binary = compile_binary()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(compute_checksum(binary) + binary)
    return binary
