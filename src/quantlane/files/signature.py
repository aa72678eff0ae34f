"""Validation of the GGUF magic and version, with hints for commonly confused file types."""

from quantlane.errors import FormatError

MAGIC = b"GGUF"
SIGNATURE_BYTES = 256
SUPPORTED_VERSIONS = (2, 3)

# "ggml", "ggmf", "ggjt" and "ggla", each stored as a little-endian integer.
_LEGACY_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")


def validate_signature(signature: bytes) -> None:
    """Raise FormatError unless `signature` is the start of a supported GGUF file."""
    if not signature.startswith(MAGIC) and not MAGIC.startswith(signature):
        raise FormatError(_describe_non_gguf_file(signature))
    if len(signature) < 8:
        raise FormatError(
            f"the file is incomplete: it has only {len(signature)} bytes, expected at least 8"
        )
    version = int.from_bytes(signature[4:8], "little")
    if version in SUPPORTED_VERSIONS:
        return
    if int.from_bytes(signature[4:8], "big") in (1, *SUPPORTED_VERSIONS):
        raise FormatError("this GGUF file is big-endian; download the little-endian version")
    raise FormatError(f"unsupported GGUF version {version}; expected 2 or 3")


def _describe_non_gguf_file(signature: bytes) -> str:
    text = signature.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; download the model with `git lfs pull`"
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return (
            "this is an HTML page, not the model; use the file's download link "
            "(on Hugging Face, /resolve/ instead of /blob/)"
        )
    if signature.startswith(_LEGACY_MAGICS):
        return "this is a legacy GGML file; download a GGUF version of the model"
    if signature.startswith(b"\0\5\x16\7"):
        return "this is a macOS AppleDouble metadata file; omit the ._ prefix from the filename"
    if signature[8:10] == b'{"':
        return "this is a safetensors file, not GGUF; pass its directory or repository as the model"
    return f"this is not a GGUF file: its magic is {signature[:4]!r}, expected {MAGIC!r}"
