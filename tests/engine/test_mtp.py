"""`draft="mtp"`, compared with the multi-token prediction layer of transformers."""

import json

import numpy as np
import pytest
from llama_cpp_converter import convert_with_llama_cpp
from split_models import SMALL_LOAD_OPTIONS, create_second_cpu, load_split_model, match_all
from tiny_models import TinyModel, get_tiny_model

import quantlane as ql
from quantlane.engine.spec_decode.mtp import MTPProposer
from quantlane.engine.spec_decode.policy import SpeculationPolicy, StepCost

torch = pytest.importorskip("torch")
PROMPTS = [np.random.default_rng(n).integers(5, 400, n).tolist() for n in (70, 9)]
QWEN_TENSOR_NAMES = {
    "mtp_block": "mtp.layers.0",
    "eh_proj": "mtp.fc",
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "post_norm": "mtp.norm",
}


class TinyMTPModel(TinyModel):
    """A model whose LM head outputs only two tokens, so half of the drafts are accepted."""

    def __init__(self, family, directory):
        from safetensors.torch import load, save_file
        from transformers.modeling_layers import MtpLayer

        super().__init__(family, directory, tie_word_embeddings=False)
        torch.manual_seed(0)
        base_model = self.module.model
        tensors = load((directory / "model.safetensors").read_bytes())
        head = self.module.lm_head.weight.data
        head[8] = -head[7]
        head[9:] = 0
        head[:7] = 0
        tensors["lm_head.weight"] = head.clone()
        self.layer = MtpLayer(
            base_model.config, type(base_model.layers[1]), type(base_model.norm), 1
        ).eval()
        self.layer.mtp_block = base_model.layers[1]
        for name, parameter in self.layer.named_parameters():
            if "norm" in name and not name.startswith("mtp_block"):
                parameter.data += 0.3 * torch.randn_like(parameter)
        mtp_tensors = {
            k: v for k, v in self.layer.state_dict().items() if not k.startswith("mtp_block")
        }
        for name, value in list(tensors.items()):
            if name.startswith("model.layers.1."):
                mtp_tensors[name.replace("model.layers.1", "mtp_block")] = value
        for name, value in mtp_tensors.items():
            module_name, suffix = name.split(".", 1)
            glm_suffix = {"mtp_block": "", "post_norm": ".shared_head.norm"}.get(
                module_name, f".{module_name}"
            )
            prefix = (
                QWEN_TENSOR_NAMES[module_name]
                if "qwen" in family
                else f"model.layers.3{glm_suffix}"
            )
            tensors[f"{prefix}.{suffix}"] = value.clone()
        save_file(tensors, directory / "model.safetensors")

    @torch.no_grad()
    def compute_logit_gaps(self, text, draft):
        """Return the gap between the MTP layer's top logit and each draft token's logit."""
        base_model = self.module.model
        margins = []
        hidden = base_model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state
        previous_hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
        for draft_index, token in enumerate(draft):
            ids = torch.tensor([text + draft[:draft_index]])
            positions = torch.arange(ids.shape[1])[None]
            rope_positions = positions.expand(3, 1, -1) if "qwen" in self.family else positions
            mask = torch.full((ids.shape[1],) * 2, -torch.inf).triu(1)[None, None]
            angles = base_model.rotary_emb(previous_hidden, rope_positions)
            rows = self.layer(
                base_model.embed_tokens(ids), previous_hidden, angles, mask, positions, None
            )
            logits = self.module.lm_head(rows[0, -1])
            margins.append(float(logits.max() - logits[token]))
            previous_hidden = torch.cat([previous_hidden, rows[:, -1:]], 1)
        return margins


@pytest.fixture(scope="module", params=["qwen35", "glm4moe"])
def tiny_model(request, tmp_path_factory):
    return TinyMTPModel(request.param, tmp_path_factory.mktemp("mtp"))


def check_drafts(tiny_model, path, device, monkeypatch):
    drafts = []
    propose_drafts = MTPProposer.propose_drafts
    select_draft_length = SpeculationPolicy.select_draft_length

    def record_drafts(self, requests):
        proposals = propose_drafts(self, requests)
        drafts.extend(zip((request.token_ids.tolist() for request in requests), proposals))
        return proposals

    def cycle_draft_length(self, stats, token_ids, output_length, batch_size, max_length):
        select_draft_length(self, stats, token_ids, output_length, batch_size)
        return max(min(len(token_ids) % 4, max_length), 0)

    monkeypatch.setattr(MTPProposer, "propose_drafts", record_drafts)
    monkeypatch.setattr(SpeculationPolicy, "select_draft_length", cycle_draft_length)
    monkeypatch.setattr("quantlane.engine.spec_decode.policy._MAX_DRAFT_COST_RATIO", 9)
    baseline_model = ql.load_model(path, device, 128, "exact", chunk=48, draft=None)
    model = ql.load_model(path, device, 128, "exact", chunk=48, draft="mtp")
    expected = baseline_model.generate_batch(PROMPTS, 40)
    actual = model.generate_batch(PROMPTS, 40)
    assert [completion.token_ids for completion in actual] == [
        completion.token_ids for completion in expected
    ]
    assert all(
        0 < completion.usage.accepted_tokens < completion.usage.drafted_tokens
        for completion in actual
    )
    assert max(gap for draft in drafts for gap in tiny_model.compute_logit_gaps(*draft)) < 0.01


@pytest.mark.many_kernels
def test_drafts_match_reference_layer_and_preserve_output(tiny_model, device, monkeypatch):
    check_drafts(tiny_model, tiny_model.to_gguf(), device, monkeypatch)


def test_split_model_drafts_and_matches_unsplit_model(tiny_model, monkeypatch):
    monkeypatch.setattr("quantlane.engine.spec_decode.policy._MAX_DRAFT_COST_RATIO", 9)
    monkeypatch.setattr(StepCost, "estimate_cost", lambda *_: StepCost(-0.5, 0))
    options = {"precision": "exact", "draft": "mtp"}
    split_model = load_split_model(
        tiny_model.to_gguf(),
        create_second_cpu(),
        "cpu",
        split_layer=1,
        cpu_offloaded=match_all,
        **options,
    )
    unsplit_model = ql.load_model(tiny_model.to_gguf(), "cpu", **SMALL_LOAD_OPTIONS, **options)
    actual = split_model.generate_ids(PROMPTS[1], 40).result()
    expected = unsplit_model.generate_ids(PROMPTS[1], 40).result()
    assert actual.token_ids == expected.token_ids and actual.usage.accepted_tokens


def test_llama_cpp_runs_converted_file(tiny_model):
    pytest.importorskip("llama_cpp")
    from peers.llama import Llama

    with Llama(tiny_model.to_gguf(), context=128) as llama_cpp_model:
        np.testing.assert_allclose(
            llama_cpp_model.logits(PROMPTS[1]), tiny_model.logits(PROMPTS[1]), atol=0.05
        )


@pytest.mark.exhaustive
def test_drafts_match_reference_with_llama_cpp_converter(tiny_model, tmp_path, monkeypatch):
    config = json.loads((tiny_model.directory / "config.json").read_text())
    config |= {"mtp_num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    (tiny_model.directory / "config.json").write_text(json.dumps(config))
    convert_with_llama_cpp({tiny_model.directory: tmp_path / "a.gguf"})
    check_drafts(tiny_model, tmp_path / "a.gguf", "cpu", monkeypatch)


@pytest.mark.parametrize(
    ("family", "message"), [("qwen35", "has none"), ("llama", "not supported")]
)
def test_missing_mtp_layer_raises_format_error(family, message):
    with pytest.raises(ql.FormatError, match=message):
        ql.load_model(get_tiny_model(family).to_gguf(), "cpu", draft="mtp")
