"""Random LoRA adapters for the tiny models, created and saved by PEFT."""

import copy
import functools
import re
import warnings

import pytest
from tiny_models import get_tiny_model

ADAPTER_CONFIGS = {
    "all": {"r": 6, "lora_alpha": 9},
    "varied": {
        "r": 4,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj", "lm_head"],
        "rank_pattern": {r"layers\.1\.self_attn\.v_proj": 9, "up_proj": 2},
        "alpha_pattern": {r"0\.self_attn\.q_proj": 7},
    },
}


class TinyAdapter:
    def __init__(self, family, config_name):
        torch = pytest.importorskip("torch")
        peft = pytest.importorskip("peft")
        model = get_tiny_model(family)
        module = copy.deepcopy(model.module)
        self.directory = model.directory / f"lora-{config_name}"
        linear_names = [
            name for name, submodule in module.named_modules() if type(submodule) is torch.nn.Linear
        ]
        # Exclude the MLP names that would also match experts, and Mamba's output projection,
        # which PEFT rejects.
        excluded_pattern = "lm_head|mixer.out_proj" + "|(gate|up|down)_proj" * (
            "experts" in str(module)
        )
        targets = [name for name in linear_names if not re.search(f"({excluded_pattern})$", name)]
        settings = {"target_modules": targets} | ADAPTER_CONFIGS[config_name]
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):  # PEFT warns about a tied LM head
            config = peft.LoraConfig(init_lora_weights=False, **settings)
            self._module = peft.get_peft_model(module, config).eval().requires_grad_(False)
            self._module.save_pretrained(self.directory)

    def logits(self, token_ids):
        import torch

        return self._module(torch.tensor([list(token_ids)]), use_cache=False).logits[0].numpy()


get_tiny_adapter = functools.cache(TinyAdapter)
