"""Chat with a model through transformers, keeping its weights packed.

python examples/chat.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import sys

from transformers import TextStreamer

import quantlane.torch as qt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a GGUF file, a safetensors directory or a hub repository")
parser.add_argument(
    "--say", action="append", help="a user message (default: read lines from stdin)"
)
parser.add_argument("--max-tokens", type=int, default=256)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()

model = qt.from_pretrained(options.model, options.device)
tokenizer = qt.load_tokenizer(options.model)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

if not options.say:
    print("Type a message, or send EOF to exit.", file=sys.stderr)
messages = []
for line in options.say or sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    ).to(model.device)
    ids = model.generate(**prompt, max_new_tokens=options.max_tokens, streamer=streamer)
    response = tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": response})
