import pytest
from tiny_models import TEXT, TinyModel


@pytest.fixture(scope="package")
def moe_model(tmp_path_factory):
    """Return a mixture-of-experts model whose rows are block-aligned for every format."""
    settings = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 4}
    settings |= {"num_experts_per_tok": 2, "num_key_value_heads": 1}
    return TinyModel("granitemoe", tmp_path_factory.mktemp("wide"), **settings)


@pytest.fixture(scope="package")
def text_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    words = TEXT.split()
    path.write_text(" ".join(words[i * i % len(words)] for i in range(1500)), "utf-8")
    return path
