import pytest
from edited_models import EditedModel
from tiny_models import get_tiny_model


@pytest.fixture(scope="session")
def endless_model_path(tmp_path_factory):
    """The path of a model that never generates an end token."""
    edited_model = EditedModel(get_tiny_model("llama").to_gguf()).set({"context_length": 10**6})
    edited_model.tensors["output.weight"][:5] = 0
    return str(edited_model.write(tmp_path_factory.mktemp("models") / "endless.gguf"))
