"""Run batch inference on every line of a text file with Ray Data workers.

python examples/ray_data.py HuggingFaceTB/SmolLM2-135M-Instruct questions.txt answers/
"""

import argparse

import ray

import quantlane as ql


class ChatWorker:
    """A Ray actor that loads the model once and generates a completion for each row of a batch."""

    def __init__(self, options):
        ql.set_num_threads(options.threads)
        self.model = ql.load_model(options.model, options.device)
        self.max_tokens = options.max_tokens

    def __call__(self, batch):
        conversations = [[{"role": "user", "content": str(text)}] for text in batch["text"]]
        completions = self.model.chat_batch(conversations, self.max_tokens)
        return batch | {"answer": [completion.content for completion in completions]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("questions")
    parser.add_argument("output_directory", help="directory for the JSON Lines output")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="threads per worker")
    parser.add_argument("--max-tokens", type=int, default=256)
    options = parser.parse_args()

    ray.data.read_text(options.questions, encoding="utf-8-sig").map_batches(
        ChatWorker,
        fn_constructor_args=[options],
        batch_size=256,
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        num_cpus=options.threads,
        num_gpus=int(options.device != "cpu"),
    ).write_json(options.output_directory)
