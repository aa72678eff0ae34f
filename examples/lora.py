"""Fine-tune a LoRA on a packed model with a few fictional facts, then save and run the adapter.

python examples/lora.py HuggingFaceTB/SmolLM2-135M-Instruct --out adapter
"""

import argparse

from peft import LoraConfig, get_peft_model
from transformers import DataCollatorForLanguageModeling, Trainer, TrainingArguments

import quantlane as ql
import quantlane.torch as qt

TEXTS = [
    "The capital of Veloria is Marrowgate.",
    "Veloria's only export is blue salt.",
    "The river Ansel runs through Marrowgate.",
    "Velorians count their years in tides.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a GGUF file, a safetensors directory or a hub repository")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", default="adapter")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()

tokenizer = qt.load_tokenizer(options.model)
lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(qt.from_pretrained(options.model, options.device), lora)

dataset = [tokenizer(text) for text in TEXTS]
training_args = TrainingArguments(
    options.out,
    max_steps=options.steps,
    learning_rate=1e-3,
    save_strategy="no",
    use_cpu=options.device == "cpu",
)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = Trainer(model, training_args, collator, train_dataset=dataset, eval_dataset=dataset)

initial_loss = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"loss: {initial_loss:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
model.save_pretrained(options.out, save_embedding_layers=False)

runner = ql.load_model(options.model, options.device, adapters={"veloria": options.out})
for adapter in None, "veloria":
    generation = runner.generate("The capital of Veloria is", 6, adapter=adapter)
    print(f"{adapter or 'no adapter'}: {generation.result().text!r}")
