"""PEFT on packed weights."""

import copy

import gguf
import pytest
import torch
from tiny_models import get_tiny_model

import quantlane.torch as qt

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def add_lora(model, targets="all-linear", **options):
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "all-linear"),
        ("llama", ["embed_tokens", "lm_head"]),
        ("qwen35", "all-linear"),
        ("granitemoe", ["q_proj", "k_proj"]),
        ("qwen3moe", ["q_proj", "v_proj"]),
    ],
)
def test_adapter_matches_on_packed_and_float_models(torch_device, family, targets, tmp_path, nmse):
    tiny_model = get_tiny_model(family)
    base = qt.from_pretrained(tiny_model.to_gguf(), torch_device, precision="exact")
    packed_model = add_lora(base, targets, init_lora_weights=False, lora_alpha=1)
    packed_model.save_pretrained(tmp_path, save_embedding_layers=False)
    float_model = peft.PeftModel.from_pretrained(
        copy.deepcopy(tiny_model.module), tmp_path, is_trainable=True
    )
    reloaded_model = peft.PeftModel.from_pretrained(
        qt.from_pretrained(tiny_model.to_gguf(), torch_device, precision="exact"), tmp_path
    )
    ids = torch.tensor([tiny_model.make_prompt()])
    results = [
        model(ids.to(model.device), labels=ids.to(model.device))
        for model in (float_model, packed_model, reloaded_model)
    ]
    assert (
        nmse(results[0].logits[0], torch.tensor(tiny_model.logits(tiny_model.make_prompt()))) > 1e-3
    )
    assert nmse(results[1].logits, results[0].logits) < 1e-5
    assert torch.equal(results[2].logits, results[1].logits)

    gradients = []
    for model, result in zip((float_model, packed_model), results):
        result.loss.backward()
        trainable_parameters = sorted(
            (name, parameter.grad)
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        )
        gradients.append(torch.cat([grad.flatten() for _, grad in trainable_parameters]))
    assert nmse(*gradients) < 1e-5


TARGET_MODULES = {"target_modules": ["q_proj", "down_proj"]}
METHODS = {
    "dora": (peft.LoraConfig, {**TARGET_MODULES, "use_dora": True}),
    "trained head": (
        peft.LoraConfig,
        {**TARGET_MODULES, "modules_to_save": ["lm_head", "embed_tokens"]},
    ),
    "trained block": (peft.LoraConfig, {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    "prompt": (peft.PromptTuningConfig, {"num_virtual_tokens": 4}),
    "p-tuning": (peft.PromptEncoderConfig, {"num_virtual_tokens": 4, "encoder_hidden_size": 16}),
    "prefix": (peft.PrefixTuningConfig, {"num_virtual_tokens": 4}),
    "ia3": (peft.IA3Config, {**TARGET_MODULES, "feedforward_modules": ["down_proj"]}),
    "lokr": (peft.LoKrConfig, TARGET_MODULES),
}


@pytest.mark.parametrize("method", METHODS)
def test_peft_methods_train_and_reload_like_float_model(method, tmp_path, nmse):
    tiny_model = get_tiny_model("llama3-rope")
    config_class, options = METHODS[method]
    ids = torch.tensor([tiny_model.make_prompt(20)])

    def load_packed_model():
        return qt.from_pretrained(tiny_model.to_gguf(), precision="exact")

    def apply_peft(base):
        return peft.get_peft_model(base, config_class(task_type="CAUSAL_LM", **options)).eval()

    base = load_packed_model()
    packed_model = apply_peft(base)
    float_model = apply_peft(copy.deepcopy(tiny_model.module))
    assert packed_model.get_nb_trainable_parameters() == float_model.get_nb_trainable_parameters()
    trainable_parameters = {
        name: parameter
        for name, parameter in float_model.named_parameters()
        if parameter.requires_grad
    }
    assert packed_model.load_state_dict(trainable_parameters, strict=False).unexpected_keys == []
    initial_logits = packed_model(ids).logits
    for model in packed_model, float_model:
        model.train()(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
    trained_logits = packed_model.eval()(ids).logits
    assert nmse(trained_logits, initial_logits) > 1e-6
    assert nmse(trained_logits, float_model.eval()(ids).logits) < 1e-9

    for model in packed_model, float_model:
        model.save_pretrained(tmp_path)
        assert (
            nmse(
                peft.PeftModel.from_pretrained(load_packed_model(), tmp_path)(ids).logits,
                trained_logits,
            )
            < 1e-9
        )


@pytest.mark.parametrize("targets", ["all-linear", ["embed_tokens", "lm_head"]])
def test_adapter_reloads_with_peft_and_load_adapter(targets, tmp_path):
    tiny_model = get_tiny_model("llama3-rope")
    bases = [qt.from_pretrained(tiny_model.to_gguf("Q8_0")) for _ in range(3)]
    model = add_lora(bases[0], targets, init_lora_weights=False)
    ids = torch.tensor([tiny_model.make_prompt()])
    model.save_pretrained(tmp_path)
    expected = model(ids).logits
    assert torch.equal(peft.PeftModel.from_pretrained(bases[1], tmp_path)(ids).logits, expected)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    bases[2].load_adapter(str(tmp_path))
    assert torch.equal(bases[2](ids).logits, expected)


def test_parameter_count_and_footprint_include_packed_weights():
    tiny_model = get_tiny_model("llama3-rope")
    model = peft.prepare_model_for_kbit_training(qt.from_pretrained(tiny_model.to_gguf("Q8_0")))
    for exclude_embeddings in False, True:
        counts = {
            variant.num_parameters(exclude_embeddings=exclude_embeddings)
            for variant in (model, tiny_model.module)
        }
        assert len(counts) == 1
    stored_bytes = sum(
        tensor.n_bytes
        for tensor in gguf.GGUFReader(tiny_model.to_gguf("Q8_0")).tensors
        if tensor.name != "rope_freqs.weight"
    )
    assert repr(model.get_memory_footprint(return_buffers=False)) == str(stored_bytes)


def test_modules_to_save_rejects_packed_experts():
    base = qt.from_pretrained(get_tiny_model("qwen3moe").to_gguf())
    with pytest.raises(qt.PackedWeightError, match="cannot unpack Experts"):
        add_lora(base, ["q_proj"], modules_to_save=["experts"])


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merge_raises_without_modifying_model(safe_merge):
    tiny_model = get_tiny_model("llama")
    model = add_lora(qt.from_pretrained(tiny_model.to_gguf()), init_lora_weights=False)
    ids = torch.tensor([tiny_model.make_prompt()])
    initial_logits = model(ids).logits
    with pytest.raises(qt.PackedWeightError, match="cannot be merged into"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(model(ids).logits, initial_logits)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_trainer_reduces_loss_and_saves_adapter(torch_device, checkpointing, tmp_path):
    tiny_model = get_tiny_model("llama3-rope")
    model = add_lora(qt.from_pretrained(tiny_model.to_gguf("Q8_0"), torch_device))
    dataset = [{"input_ids": tiny_model.make_prompt(), "labels": tiny_model.make_prompt()}] * 2
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=5,
        learning_rate=1e-2,
        per_device_train_batch_size=1,
        gradient_checkpointing=checkpointing,
        use_cpu=torch_device == "cpu",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, eval_dataset=dataset)
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.95 * initial_loss
    assert (tmp_path / "checkpoint-5" / "adapter_model.safetensors").exists()
