"""Model resolution: local paths, the Hugging Face cache, and downloads from the Hub.

huggingface_hub is slow to import, so only the functions that handle a Hub address import it.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from quantlane.errors import FormatError, QuantlaneError, prefix_errors
from quantlane.files.file_selection import (
    PEFT_FILES,
    list_gguf_tags,
    select_adapter_files,
    select_gguf_files,
    select_model_files,
    select_original_files,
    select_safetensors_files,
)
from quantlane.files.hub_address import HubAddress, parse_hub_address
from quantlane.files.signature import SIGNATURE_BYTES, validate_signature
from quantlane.paths import expand_user_path, get_cache_directory, replace_atomically

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

_TIMEOUT_SECONDS = 30
_MAX_REASON_LENGTH = 400
_RETRY_STATUS_CODES = (408, 429, 500, 502, 503, 504)  # huggingface_hub's default for backoff
_VOCABULARY_FILES = {"tokenizer.json", "tokenizer.model", "merges.txt", "vocab.txt"}
_NO_MODEL_MESSAGE = "no GGUF file, and no safetensors with a config.json"
_NO_ADAPTER_MESSAGE = f"no adapter: expected a GGUF file, or {' and '.join(PEFT_FILES)}"

# Maps a repository's filenames and a tag to the filenames to download.
FileSelector = Callable[[Collection[str], str], list[str]]

# Maps each safetensors path to the dtype and shape of its tensors, by tensor name.
SafetensorsHeaders = dict[Path, dict[str, tuple[str, tuple[int, ...]]]]


def locate(model: str | os.PathLike[str]) -> Path:
    """Resolve a path, `owner/repo[:TAG]` or a Hub URL to a GGUF file or a safetensors directory.

    A cached model is resolved without network access.
    """
    return _locate_model(model, download_weights=True)[0]


def locate_original(model: str | os.PathLike[str]) -> Path:
    """Resolve `model` like `locate`, but prefer a repository's safetensors to its GGUF files."""
    return _locate_model(model, download_weights=True, select_files=select_original_files)[0]


def locate_headers(model: str | os.PathLike[str]) -> tuple[Path, SafetensorsHeaders]:
    """Resolve `model` like `locate`, but fetch only the headers of uncached safetensors files."""
    return _locate_model(model, download_weights=False)


def locate_adapter(adapter: str | os.PathLike[str]) -> Path:
    """Resolve a path or a Hub address to a LoRA adapter's GGUF file or PEFT directory."""
    name = os.fspath(adapter)
    path = expand_user_path(name)
    with _wrap_read_errors(name):
        if not (name and os.path.exists(path)):
            if not isinstance(adapter, str) or not (address := parse_hub_address(name)):
                raise QuantlaneError(
                    f"there is no adapter {name!r}: expected an existing path or owner/repo"
                )
            path = (
                _find_cached_model(address, select_adapter_files)
                or _download_model(address, select_adapter_files)[0]
            )
        if path.is_dir():
            if not (files := select_adapter_files(os.listdir(path))):
                raise QuantlaneError(f"{path} contains {_NO_ADAPTER_MESSAGE}")
            path /= files[0]
        return path.parent if path.name in PEFT_FILES else _resolve_model_file(path)


def _locate_model(
    model: str | os.PathLike[str],
    download_weights: bool,
    select_files: FileSelector = select_model_files,
) -> tuple[Path, SafetensorsHeaders]:
    name = os.fspath(model)
    path = expand_user_path(name)
    with _wrap_read_errors(name):
        if name and os.path.exists(path):
            if path.is_dir():
                return _find_model_in_directory(path), {}
            return _resolve_model_file(path), {}
        address = parse_hub_address(name) if isinstance(model, str) else None
        if address is None:
            raise QuantlaneError(
                f"there is no file or directory {name!r} (specify a Hub model as owner/repo)"
            )
        if cached_path := _find_cached_model(address, select_files):
            return cached_path, {}
        return _download_model(address, select_files, download_weights)


@contextmanager
def _wrap_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QuantlaneError(f"cannot read {name!r}: {error.strerror}") from error


def _resolve_model_file(path: Path) -> Path:
    if path.suffix == ".safetensors" and path.with_name("config.json").exists():
        return path.parent
    if not path.is_file():
        raise FormatError(f"{path}: expected a GGUF file, got a pipe or a device")
    with path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    if b'"schemaVersion"' in signature and (blob_path := _find_ollama_blob(path)):
        return _resolve_model_file(blob_path)
    with prefix_errors(path, FormatError):
        validate_signature(signature)
    return path


def _find_ollama_blob(manifest_path: Path) -> Path | None:
    """Return the weights blob of the Ollama manifest at manifests/REGISTRY/OWNER/MODEL/TAG."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        for layer in json.loads(manifest_path.read_bytes())["layers"]:
            if layer["mediaType"] == "application/vnd.ollama.image.model":
                blob_name = str(layer["digest"]).replace(":", "-")
                blob_path = manifest_path.absolute().parents[4] / "blobs" / blob_name
                return blob_path if blob_path.name == blob_name and blob_path.is_file() else None
    return None


def _find_model_in_directory(directory: Path) -> Path:
    filenames = os.listdir(directory)
    if select_safetensors_files(filenames):
        return directory
    if shard_names := select_gguf_files(filenames):
        return directory / shard_names[0]
    raise QuantlaneError(f"{directory} contains {_NO_MODEL_MESSAGE}")


def _get_snapshot_model_path(snapshot: Path, files: list[str]) -> Path:
    return snapshot if "config.json" in files else snapshot / files[0]


def _get_listings_directory(address: HubAddress) -> Path:
    """Return the directory with one JSON file listing per commit downloaded for `address`.

    A listing identifies incomplete downloads and the default GGUF file. The directory also records
    the earlier commits of a branch, whereas the Hugging Face cache records only the latest.
    """
    name = f"{address.repository}@{address.revision}".removesuffix("@main")
    return get_cache_directory() / "listings" / name.replace("/", "--")


def _write_listing(path: Path, filenames: list[str]) -> None:
    with suppress(OSError):  # The cache lookup falls back to the files in the snapshot.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(filenames))


def _iter_cached_snapshots(address: HubAddress) -> Iterator[Path]:
    """Yield the snapshot directories of `address.revision`, starting with its current commit."""
    from huggingface_hub import errors, snapshot_download

    revisions = [address.revision]
    with suppress(OSError):
        listing_paths = _get_listings_directory(address).iterdir()
        revisions += [path.name for path in sorted(listing_paths, key=os.path.getmtime)[::-1]]
    for revision in revisions:
        try:
            # ignore_patterns disables the check that the snapshot has all the repository's files.
            snapshot = snapshot_download(
                address.repository, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, errors.HFValidationError):  # LocalEntryNotFoundError is an OSError.
            continue
        yield Path(snapshot)


def _find_cached_model(address: HubAddress, select_files: FileSelector) -> Path | None:
    """Return the model's path if one cached snapshot contains all of its files."""
    for snapshot in _iter_cached_snapshots(address):
        listing_path = _get_listings_directory(address) / snapshot.name
        try:
            files = select_files(json.loads(listing_path.read_bytes()), address.tag)
        except (OSError, ValueError):  # Another program created the snapshot; it may be incomplete.
            filenames = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
            files = select_files(filenames, address.tag)
            if "config.json" in files and _VOCABULARY_FILES.isdisjoint(files):
                continue
        if files and all((snapshot / filename).is_file() for filename in files):
            return _get_snapshot_model_path(snapshot, files)
    return None


def _download_model(
    address: HubAddress, select_files: FileSelector, download_weights: bool = True
) -> tuple[Path, SafetensorsHeaders]:
    from huggingface_hub import HfApi

    repository, tag, revision = address
    hub_api = HfApi()
    requested_revision = None if revision == "main" else revision
    fetch_model_info = partial(
        hub_api.model_info, repository, revision=requested_revision, timeout=_TIMEOUT_SECONDS
    )
    with _wrap_hub_errors(address):
        model_info = _call_with_backoff(fetch_model_info)
    commit = str(model_info.sha)
    filenames = [file.rfilename for file in model_info.siblings or []]
    files = select_files(filenames, tag)
    if not files and select_files is select_adapter_files:
        raise QuantlaneError(f"{repository} contains {_NO_ADAPTER_MESSAGE}")
    if not files:
        raise QuantlaneError(_format_missing_model_error(repository, tag, filenames))
    if commit.isalnum():
        _write_listing(_get_listings_directory(address) / commit, filenames)
    weight_files = [name for name in files if name.endswith(".safetensors") and "/" not in name]
    header_only_files = [] if download_weights else weight_files
    with _wrap_hub_errors(address):
        # Download by commit hash, because the branch can advance between two files.
        download_file = partial(hub_api.hf_hub_download, repository, revision=commit)
        paths = [
            _call_with_backoff(partial(download_file, filename))
            for filename in files
            if filename not in header_only_files
        ]
        snapshot = Path(paths[0]).parents[files[0].count("/")]
        fetch_header = partial(hub_api.parse_safetensors_file_metadata, repository, revision=commit)
        headers = {}
        for filename in header_only_files:
            tensor_infos = _call_with_backoff(partial(fetch_header, filename)).tensors
            headers[snapshot / filename] = {
                tensor_name: (str(tensor_info.dtype), tuple(tensor_info.shape))
                for tensor_name, tensor_info in tensor_infos.items()
            }
    # A download by commit hash does not update the branch's cached ref; resolve_revision does.
    # An error from resolve_revision is harmless, because the listing also records the commit.
    with suppress(Exception):
        hub_api.resolve_revision(repository, revision=requested_revision)
    return _get_snapshot_model_path(snapshot, files), headers


def _call_with_backoff[T](api_call: Callable[[], T]) -> T:
    """Call `api_call`, and retry the call once after a transient HTTP error has cleared.

    huggingface_hub retries neither a metadata request nor a 5xx response to a file's GET request.
    `http_stream_backoff` retries the failed request, and honors the rate limit headers.
    """
    from huggingface_hub import errors, utils

    try:
        return api_call()
    except errors.HfHubHTTPError as error:
        if error.response.status_code not in _RETRY_STATUS_CODES:
            raise
        request = error.response.request
    # Stream the response and leave its body unread, because it can be an entire weights file.
    with utils.http_stream_backoff(  # type: ignore[attr-defined]
        "GET",
        str(request.url),
        headers=request.headers,
        timeout=_TIMEOUT_SECONDS,
        retry_on_status_codes=_RETRY_STATUS_CODES,
    ):
        pass
    return api_call()


@contextmanager
def _wrap_hub_errors(address: HubAddress) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The HTTP client's exception types vary with the library version.
        raise QuantlaneError(_format_download_error(address, error)) from error


def _format_missing_model_error(repository: str, tag: str, filenames: list[str]) -> str:
    if tags := list_gguf_tags(filenames):
        return f"{repository} has no {tag} file; available tags: {', '.join(map(repr, tags))}"
    if select_safetensors_files(filenames):
        return f"{repository} has safetensors and no GGUF files; omit ':{tag}'"
    return f"{repository} contains {_NO_MODEL_MESSAGE}"


def _format_download_error(address: HubAddress, error: Exception) -> str:
    from huggingface_hub import constants, errors

    repository = address.repository
    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # The library wraps a failed request in a cache miss error.
    if isinstance(error, errors.HFValidationError):
        return f"{repository} is neither a path nor a valid repository id: {_sanitize_text(error)}"
    if isinstance(error, errors.HfHubHTTPError):
        return _format_http_error(address, error)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{repository} is not cached, and HF_HUB_OFFLINE is set"
    reason = _sanitize_text(error) or type(error).__name__
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"cannot save {repository} in {constants.HF_HUB_CACHE}: {reason}"
    return f"{repository} is not cached, and the Hub cannot be reached: {reason}"


def _format_http_error(address: HubAddress, error: "HfHubHTTPError") -> str:
    from huggingface_hub import errors

    repository = address.repository
    status_code = error.response.status_code
    status = f"HTTP status {status_code}"
    if error.server_message:
        status += f": {_sanitize_text(error.server_message)}"
    # With a valid token, a missing or private repository returns 404 and a gated one returns 403.
    if status_code == 401 and "authorization" in error.response.request.headers:
        return (
            f"cannot download {repository}: the access token is invalid or expired ({status}); "
            "correct HF_TOKEN if it is set, or run `hf auth login --force`"
        )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated: accept its terms on its model page, "
            f"then run `hf auth login` ({status})"
        )
    if isinstance(error, errors.RepositoryNotFoundError) or status_code == 401:
        return (
            f"{repository} is neither a path nor a repository on the Hub "
            "(for a private repository, run `hf auth login`)"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no branch, tag or commit {address.revision!r}"
    return f"cannot download {repository}: the Hub returned {status}"


def _sanitize_text(message: object) -> str:
    """Return `message` as one printable line of at most `_MAX_REASON_LENGTH` characters."""
    text = "".join(character if character.isprintable() else " " for character in str(message))
    return " ".join(text.split())[:_MAX_REASON_LENGTH]
