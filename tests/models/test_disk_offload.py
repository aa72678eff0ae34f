"""Disk offloading: experts and embedding tables that are read from the file on demand."""

import os
import shutil

import numpy as np
import pytest
from edited_models import EditedModel
from split_models import SMALL_LOAD_OPTIONS, load_split_model
from tiny_models import TinyModel, get_tiny_model

import quantlane as ql
from quantlane.errors import FormatError

TOKEN_IDS = np.random.default_rng(0).integers(5, 400, 70).tolist()
SAMPLING_OPTIONS = {"temperature": 2.0, "seed": 0}


def load_disk_offloaded(path, **options):
    return load_split_model(
        path,
        "cpu",
        disk_offloaded=lambda matrix: matrix.is_expert_weight or not matrix.is_matmul_weight,
        **options,
    )


def assert_matches_resident_model(model, path):
    resident_model = ql.load_model(path, "cpu", **SMALL_LOAD_OPTIONS)
    assert model.placement["disk"] and np.array_equal(
        model.logits(TOKEN_IDS), resident_model.logits(TOKEN_IDS)
    )
    actual = list(model.generate_ids(TOKEN_IDS[:3], 40, **SAMPLING_OPTIONS))
    expected = list(resident_model.generate_ids(TOKEN_IDS[:3], 40, **SAMPLING_OPTIONS))
    assert actual == expected


@pytest.fixture
def path(tmp_path):
    return shutil.copy(get_tiny_model("qwen35moe").to_gguf("Q8_0"), tmp_path / "model.gguf")


@pytest.mark.parametrize("cache_fraction", [0, 0.4, 1])
def test_output_is_independent_of_expert_cache_size(cache_fraction, path):
    assert_matches_resident_model(
        load_disk_offloaded(path, expert_cache_fraction=cache_fraction), path
    )


def test_experts_with_partial_row_tile_match_resident_model(tmp_path):
    path = TinyModel("qwen3moe", tmp_path, moe_intermediate_size=21).to_gguf()
    assert_matches_resident_model(load_disk_offloaded(path), path)


def test_sharded_model_matches_resident_model(path, tmp_path):
    EditedModel(path).write(tmp_path / "part.gguf", split_max_tensors=5)
    first_shard = min(tmp_path.glob("part-*.gguf"))
    assert_matches_resident_model(load_disk_offloaded(first_shard), first_shard)


def overwrite_file(path):
    with open(path, "r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(100))


def replace_file(path):
    shutil.copy2(path, copy_path := path.with_suffix(".new"))
    os.replace(copy_path, path)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot modify an open file")
@pytest.mark.parametrize(
    "modify_file", [overwrite_file, replace_file, os.unlink, lambda x: os.truncate(x, 100)]
)
def test_modified_file_raises_format_error(modify_file, path):
    model = load_disk_offloaded(path)
    generation = model.generate_ids(TOKEN_IDS, 20)
    next(generation)
    modify_file(path)
    for run_model in lambda: list(generation), lambda: model.logits(TOKEN_IDS):
        with pytest.raises(FormatError, match=r"model\.gguf was changed, moved or deleted"):
            run_model()


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot modify an open file")
def test_truncated_ngram_table_raises_format_error(tmp_path):
    path = shutil.copy(get_tiny_model("qwen4exp").to_gguf(), tmp_path / "model.gguf")
    model = ql.load_model(path, "cpu", **SMALL_LOAD_OPTIONS)
    os.truncate(path, 100)
    with pytest.raises(FormatError, match="was changed"):
        model.logits(TOKEN_IDS)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot modify an open file")
def test_failed_read_does_not_corrupt_expert_cache(path, monkeypatch):
    # Simulate a disk error, which does not change the file's size or modification time.
    for module in "files.reader", "devices.cpu.file_io":
        monkeypatch.setattr(f"quantlane.{module}.get_file_version", lambda _: ())
    model = load_disk_offloaded(path, expert_cache_fraction=1)
    data = path.read_bytes()
    os.truncate(path, len(data) // 2)
    with pytest.raises(OSError, match="could not be read"):
        model.logits(TOKEN_IDS)
    path.write_bytes(data)
    assert_matches_resident_model(model, path)
