"""Model resolution for local paths, and against a mock Hub server on the loopback interface."""

import hashlib
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import safetensors.numpy
from files.gguf_bytes import encode_gguf, encode_number_key

from quantlane.errors import FormatError, QuantlaneError
from quantlane.files import locate, open_gguf
from quantlane.files.file_selection import select_gguf_files
from quantlane.files.hub import locate_adapter, locate_headers, locate_original

SHARDS = [f"Q6_K/m-Q6_K-0000{shard_number}-of-00002.gguf" for shard_number in (1, 2)]
GGUF_FILES = ["m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "m-Q6_K_L.gguf", "m.q8_0.gguf", *SHARDS]
AUXILIARY_FILES = ["README.md", "a-mmproj-F16.gguf", "imatrix.gguf", "a/mtp-m-Q4_K_M.gguf"]
CHECKPOINT_FILES = ["config.json", "tokenizer.json", "chat_template.jinja", "model.safetensors"]
TOOL_USE_TEMPLATE = "additional_chat_templates/tool_use.jinja"
VALID_TOKEN = "hf_valid"
REPOSITORIES = {
    "me/packed": GGUF_FILES + AUXILIARY_FILES,
    "me/plain": [
        *CHECKPOINT_FILES,
        "consolidated.safetensors",
        "pytorch_model.bin",
        "onnx/model.onnx",
    ],
    "me/both": [*CHECKPOINT_FILES, TOOL_USE_TEMPLATE, "vocab.json", "m-Q8_0.gguf"],
    "me/gated": CHECKPOINT_FILES,
    "me/lora": ["README.md", "adapter_config.json", "adapter_model.safetensors", "optimizer.pt"],
    "me/empty": ["README.md"],
}


def make_file_body(name):
    if name in SHARDS:
        return encode_gguf(
            [encode_number_key("split.no", SHARDS.index(name)), encode_number_key("split.count", 2)]
        )
    return encode_gguf([encode_number_key(name, 1)])


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = urlsplit(self.path).path.removeprefix("/api/models")
        pattern = "/([^/]+/[^/]+)(?:/(?:resolve|revision)/([^/]+))?/?(.*)"
        repository, revision, name = re.fullmatch(pattern, path).groups("main")
        branches = {"main": self.server.commit, "refs/pr/1": "f" * 40}
        self.commit = branches.get(unquote(revision), revision)
        self.server.commit = self.server.next_commit or self.server.commit
        if response := self.pop_injected_response(name):
            self.send_mock_response(*response)
        elif self.headers["Authorization"] not in (None, f"Bearer {VALID_TOKEN}"):
            self.send_mock_response(
                401, {"X-Error-Message": "Invalid credentials in Authorization header"}
            )
        elif repository not in REPOSITORIES:
            self.send_mock_response(401, {"X-Error-Code": "RepoNotFound"})
        elif len(self.commit) != 40:
            self.send_mock_response(404, {"X-Error-Code": "RevisionNotFound"})
        elif not name:
            files = [{"rfilename": name} for name in REPOSITORIES[repository]]
            info = {"id": repository, "sha": self.commit, "siblings": files}
            self.send_mock_response(200, {}, json.dumps(info).encode())
        elif repository == "me/gated":
            self.send_mock_response(401, {"X-Error-Code": "GatedRepo"})
        elif name in self.server.forbidden_files:
            self.send_mock_response(403, {})
        else:
            body = self.server.bodies.get(name) or make_file_body(name)
            self.send_mock_response(200, {"ETag": hashlib.sha1(body).hexdigest()}, body)

    do_HEAD = do_GET

    def pop_injected_response(self, filename):
        responses = self.server.injected_responses.get((self.command, filename))
        return responses.pop(0) if responses else None

    def send_mock_response(self, status, headers, body=b""):
        self.send_response(status)
        headers = headers | {"Content-Length": len(body), "X-Repo-Commit": self.commit}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    def resolve_mock_host(host, port, *args, getaddrinfo=socket.getaddrinfo, **kwargs):
        if (host, port) != server.server_address:
            pytest.fail(f"unexpected connection to {host}:{port}")
        return getaddrinfo(host, port, *args, **kwargs)

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.requests = []
        server.forbidden_files = []
        server.commit = "a" * 40
        server.bodies = {}  # filename -> body, overriding `make_file_body`
        server.next_commit = None  # the commit that main advances to after the next request
        # (method, filename) -> queue of (status, headers). The model info request has filename "".
        server.injected_responses = {}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "60")
        monkeypatch.setenv("QUANTLANE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(socket, "getaddrinfo", resolve_mock_host)
        # huggingface_hub reads the environment at import time, so patch its constants too.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        # An inherited value can exceed the maximum socket timeout.
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("Q8_0", ["m.q8_0.gguf"]),
        ("Q6_K", SHARDS),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q4_K", []),
    ],
)
def test_tag_selects_matching_files(tag, expected):
    assert select_gguf_files(GGUF_FILES + AUXILIARY_FILES, tag) == expected


def test_default_selection_excludes_auxiliary_files():
    assert select_gguf_files([*AUXILIARY_FILES, "z-Q2_K-imatrix.gguf"]) == ["z-Q2_K-imatrix.gguf"]


@pytest.mark.parametrize(
    "tags",
    [
        "UD-Q4_K_XL IQ4_XS BF16",
        "IQ4_XS Q3_K_S Q2_K Q4_0_4_8 F16",
        "Q5_K_S Q3_K_S BF16",
        "MXFP4 BF16",
        "IQ1_S BF16",
        "f16 F32",
        "Q8_0 Q4_K_S",
    ],
)
def test_default_selection_uses_preferred_tag_or_nearest_bit_width(tags):
    names = [f"m-{tag}.gguf" for tag in tags.split()]
    assert select_gguf_files([*names, "._m-Q4_K_M.gguf"]) == names[:1]


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("hf.co/me/packed", "m-Q4_K_M.gguf"),
        ("hf.co/me/packed:latest", "m-Q4_K_M.gguf"),
        ("hf.co/me/packed:Q8_0", "m.q8_0.gguf"),
        (" https://huggingface.co/me/packed/\n", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/me/packed?local-app=ollama#usage", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/me/packed?show_file_info=m-F16.gguf", "m-F16.gguf"),
        ("huggingface.co/me/packed/tree/main", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/me/packed/tree/main/Q6_K", SHARDS[0]),
        (f"https://huggingface.co/me/packed/blob/main/{SHARDS[1]}", SHARDS[0]),
        ("https://huggingface.co/me/packed/resolve/main/m%2DF16.gguf?download=true", "m-F16.gguf"),
        ("hf://me/packed/m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_hub_url_resolves_to_expected_file(hub, address, name):
    path = locate(address)
    hub.requests.clear()
    assert path == locate(address) == locate(f"me/packed:{name}")
    assert path.as_posix().endswith(name) and hub.requests == []


def test_locate_original_prefers_safetensors_unless_tagged():
    assert locate("me/both").name == "m-Q8_0.gguf"
    assert (locate_original("me/both") / "model.safetensors").is_file()
    assert locate_original("me/both:Q8_0").name == "m-Q8_0.gguf"
    assert locate_original("me/packed") == locate("me/packed")


def test_safetensors_url_selects_checkpoint_instead_of_gguf():
    directory = locate("https://huggingface.co/me/both/blob/main/model.safetensors")
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*.*")}
    assert names == {*CHECKPOINT_FILES, TOOL_USE_TEMPLATE}


@pytest.mark.parametrize("revision", ["refs%2Fpr%2F1", "f" * 40])
def test_revisions_are_cached_separately(hub, revision):
    address = f"https://huggingface.co/me/packed/blob/{revision}/m-Q4_K_M.gguf"
    assert locate(address).parent.name == "f" * 40
    assert locate("me/packed").parent.name == "a" * 40
    hub.requests.clear()
    assert locate(address).parent.name == "f" * 40 and hub.requests == []


def test_download_uses_single_commit(hub, tmp_path):
    hub.next_commit = "b" * 40
    directory = locate("me/plain")
    assert list(directory.parent.iterdir()) == [directory] and directory.name == "a" * 40
    assert {path.name for path in directory.iterdir()} == set(CHECKPOINT_FILES)


def test_split_model_download_fetches_only_matching_shards():
    path = locate("me/packed:Q6_K")
    assert len(open_gguf(path).paths) == 2
    assert len(list(path.parents[1].rglob("*.gguf"))) == 2


def test_checkpoint_download_skips_unused_files():
    assert {path.name for path in locate("me/plain").iterdir()} == set(CHECKPOINT_FILES)


@pytest.mark.parametrize("model", ["me/plain", "me/packed", "me/packed:Q6_K"])
def test_cached_model_resolves_without_requests(hub, tmp_path, model):
    path = locate(model)
    hub.requests.clear()
    assert locate(model) == path
    shutil.rmtree(tmp_path / "cache")
    script = f"""
import quantlane.files
assert str(quantlane.files.locate({model!r})) == {str(path)!r}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert hub.requests == []


def test_local_path_does_not_import_huggingface_hub(tmp_path):
    (tmp_path / "m.gguf").write_bytes(encode_gguf())
    script = f"""
import sys, quantlane.files
quantlane.files.locate({str(tmp_path)!r})
assert "huggingface_hub" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_huggingface_hub_cache_is_reused_without_requests(hub):
    from huggingface_hub import hf_hub_download

    expected = hf_hub_download("me/packed", "m-F16.gguf")
    hub.requests.clear()
    assert str(locate("me/packed:F16")) == expected
    assert hub.requests == []


def test_cached_tag_is_not_default_and_persists_after_new_commit(hub):
    first_path = locate("me/packed:F16")
    hub.commit = "b" * 40
    assert locate("me/packed").name == "m-Q4_K_M.gguf"
    hub.requests.clear()
    assert locate("me/packed:F16") == first_path
    assert hub.requests == []


@pytest.mark.parametrize(
    ("model", "name"), [("me/packed:Q6_K", SHARDS[1]), ("me/plain", "chat_template.jinja")]
)
def test_partial_download_completes_on_next_call(hub, tmp_path, model, name):
    hub.forbidden_files = [name]
    with pytest.raises(QuantlaneError, match="status 403"):
        locate(model)
    hub.forbidden_files = []
    locate(model)
    assert len(list(tmp_path.glob(f"hub/*/snapshots/*/{name}"))) == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("me/unknown", "neither a path nor a repository"),
        ("me/a--b", "neither a path nor a valid repository id"),
        ("me/gated", "gated"),
        ("me/empty", "contains no GGUF"),
        (
            "me/packed:Q3_K",
            "no Q3_K file; available tags: 'BF16', 'F16', 'Q4_K_M', 'Q6_K', 'Q6_K_L', 'q8_0'",
        ),
        ("me/plain:Q8_0", "omit ':Q8_0'"),
        ("hf.co/me/packed/blob/main/absent.gguf", "no absent.gguf file"),
        ("hf.co/me/packed/tree/absent", "no branch, tag or commit 'absent'"),
        ("https://huggingface.co/datasets/me/packed", "no file or directory"),
        ("models/absent.gguf", "no file or directory"),
        ("./absent", "no file or directory"),
        ("", "no file or directory"),
    ],
)
def test_resolution_error_is_single_line(model, message):
    with pytest.raises(QuantlaneError, match=message) as exc_info:
        locate(model)
    assert str(exc_info.value).isprintable()


@pytest.fixture
def sleep_durations(monkeypatch):
    """Record the arguments of `time.sleep` instead of sleeping."""
    durations = []
    monkeypatch.setattr(time, "sleep", durations.append)
    return durations


@pytest.mark.usefixtures("sleep_durations")
@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("resolve", "method", "filename"),
    [
        pytest.param(locate, "GET", "", id="model_info"),
        pytest.param(locate, "HEAD", "model.safetensors", id="file_metadata"),
        pytest.param(locate, "GET", "model.safetensors", id="file_body"),
        pytest.param(locate_headers, "GET", "model.safetensors", id="safetensors_header"),
    ],
)
def test_transient_http_error_is_retried(hub, status, resolve, method, filename):
    hub.bodies["model.safetensors"] = safetensors.numpy.save({"w": np.ones(1, np.float16)})
    hub.injected_responses[method, filename] = [(status, {})]
    assert resolve("me/plain")
    assert hub.injected_responses[method, filename] == []


def test_retries_honor_retry_after_and_are_bounded(hub, sleep_durations):
    hub.injected_responses["GET", ""] = [(429, {"Retry-After": "20"})] * 100
    with pytest.raises(QuantlaneError, match="HTTP status 429"):
        locate("me/plain")
    assert min(sleep_durations) >= 20 and len(hub.requests) < 10


@pytest.mark.parametrize(
    ("method", "filename", "error_code"),
    [
        ("GET", "", ""),
        ("HEAD", "config.json", ""),
        ("GET", "config.json", ""),
        ("HEAD", "config.json", "GatedRepo"),
    ],
)
def test_http_403_error_includes_server_message(hub, method, filename, error_code):
    message = "Your request is awaiting review"
    headers = {"X-Error-Message": message, "X-Error-Code": error_code}
    hub.injected_responses[method, filename] = [(403, headers)]
    with pytest.raises(QuantlaneError, match=f"HTTP status 403: {message}") as exc_info:
        locate("me/plain")
    assert str(exc_info.value).isprintable()


def test_invalid_token_error_omits_token_value(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_revoked")
    with pytest.raises(QuantlaneError, match=r"token is invalid.*HF_TOKEN") as exc_info:
        locate("me/packed")
    assert "hf_revoked" not in str(exc_info.value)
    monkeypatch.setenv("HF_TOKEN", VALID_TOKEN)
    assert locate("me/packed").is_file()


def test_offline_mode_resolves_only_cached_models(hub, monkeypatch):
    from huggingface_hub import constants

    expected = locate("me/packed")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("me/packed") == expected
    with pytest.raises(QuantlaneError, match="HF_HUB_OFFLINE is set"):
        locate("me/plain")
    assert hub.requests == []


def test_connection_failure_is_reported(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(QuantlaneError, match="cannot be reached"):
        locate("me/packed")


def test_unwritable_cache_fails_only_for_downloads(tmp_path):
    (tmp_path / "cache").touch()
    assert locate("me/packed").is_file()
    shutil.rmtree(tmp_path / "hub")
    (tmp_path / "hub").touch()
    with pytest.raises(QuantlaneError, match="cannot save"):
        locate("me/packed")


def test_local_path_resolves_without_requests(hub, tmp_path):
    with pytest.raises(QuantlaneError, match="contains no GGUF"):
        locate(tmp_path)
    for name in "sha256-00", "m.gguf":
        (tmp_path / name).write_bytes(encode_gguf())
        assert locate(str(tmp_path / name)) == tmp_path / name
    (tmp_path / "._m.gguf").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X")
    assert locate(tmp_path) == tmp_path / "m.gguf"
    with pytest.raises(FormatError, match="macOS"):
        locate(tmp_path / "._m.gguf")
    for name in CHECKPOINT_FILES:
        (tmp_path / name).write_text("<html>")
    assert locate(tmp_path) == locate(tmp_path / "model.safetensors") == tmp_path
    with pytest.raises(FormatError, match="HTML"):
        locate(tmp_path / "config.json")
    assert hub.requests == []


def test_ollama_manifest_resolves_to_blob(tmp_path):
    manifest = tmp_path / "manifests/registry/library/m/latest"
    blob = tmp_path / "blobs/sha256-01"
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{layer_type}", "digest": f"sha256:0{index}"}
        for index, layer_type in enumerate(["projector", "model", "template"])
    ]
    for path in manifest, blob:
        path.parent.mkdir(parents=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
    blob.write_bytes(encode_gguf())
    assert locate(manifest) == blob


def test_locate_headers_skips_weight_download(hub):
    hub.bodies["model.safetensors"] = safetensors.numpy.save({"w": np.ones((2, 3), np.float16)})
    directory, headers = locate_headers("me/plain")
    assert headers == {directory / "model.safetensors": {"w": ("F16", (2, 3))}}
    assert {path.name for path in directory.iterdir()} == set(CHECKPOINT_FILES) - {
        "model.safetensors"
    }
    assert (locate("me/plain") / "model.safetensors").is_file()
    assert locate_headers("me/plain") == (directory, {})


def test_locate_adapter_downloads_peft_and_gguf_files(hub):
    directory = locate_adapter("me/lora")
    assert sorted(path.name for path in directory.iterdir()) == REPOSITORIES["me/lora"][1:3]
    hub.requests.clear()
    assert locate_adapter("me/lora") == directory and not hub.requests
    assert locate_adapter("me/packed:F16").name == "m-F16.gguf"
    with pytest.raises(QuantlaneError, match="me/plain contains no adapter"):
        locate_adapter("me/plain")


@pytest.mark.parametrize("resolve", [locate, locate_adapter])
def test_unreadable_directory_error_includes_path(resolve, tmp_path, monkeypatch):
    def raise_permission_error(directory):  # File permissions do not apply to root.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("os.listdir", raise_permission_error)
    with pytest.raises(QuantlaneError, match=r"cannot read .*: Permission denied"):
        resolve(tmp_path)
