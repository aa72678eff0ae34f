"""Parser for Hugging Face Hub addresses: `owner/repo[:TAG]`, `hf://` URIs and web URLs."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

_NAME_PATTERN = r"\w[\w.-]*"
_REPOSITORY_PATTERN = rf"(?P<repository>{_NAME_PATTERN}/{_NAME_PATTERN})"
_TAG_PATTERN = r"(?::(?P<tag>[\w./+-]+))?"
_PATH_PATTERN = r"(?:/(?P<path>[^?#]*))?"
_HOST_PATTERN = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?!datasets/|spaces/)"
_REVISION_PATTERN = r"(?P<revision>(?:refs/pr/)?\w[\w.%-]*)"
_ADDRESS_PATTERNS = (
    rf"{_HOST_PATTERN}{_REPOSITORY_PATTERN}{_TAG_PATTERN}"
    rf"(?:/(?:blob|resolve|tree|raw)/{_REVISION_PATTERN}{_PATH_PATTERN})?/?"
    r"(?:\?(?P<query>[^#]*))?(?:#.*)?",
    rf"hf://(?:models/)?{_REPOSITORY_PATTERN}(?:@{_REVISION_PATTERN})?"
    rf"{_TAG_PATTERN}{_PATH_PATTERN}",
    rf"{_REPOSITORY_PATTERN}{_TAG_PATTERN}",
)


class HubAddress(NamedTuple):
    repository: str
    tag: str = ""  # a quantization tag, a file path or a directory path
    revision: str = "main"


def parse_hub_address(text: str) -> HubAddress | None:
    matches = (re.fullmatch(pattern, text.strip(), re.ASCII) for pattern in _ADDRESS_PATTERNS)
    if not (match := next(filter(None, matches), None)):
        return None
    groups = {name: value for name, value in match.groupdict().items() if value}
    # The Hub's GGUF viewer puts the filename in the show_file_info query parameter.
    query_filename = parse_qs(groups.get("query", "")).get("show_file_info", [""])[0]
    tag = unquote(groups.get("path", "")).strip("/") or query_filename or groups.get("tag", "")
    revision = unquote(groups.get("revision", "main"))
    if groups["repository"].endswith((".gguf", ".safetensors")) or ".." in revision:
        return None
    # "latest" is Ollama's name for the default tag.
    return HubAddress(groups["repository"], "" if tag == "latest" else tag, revision)
