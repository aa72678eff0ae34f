"""Fuzz the reader with atheris: python tests/files/fuzz_reader.py -max_total_time=600"""

import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["quantlane"]):
    from files.gguf_bytes import assert_opens_or_raises, make_sample_files


def main():
    with tempfile.TemporaryDirectory() as directory:
        corpus = Path(directory, "corpus")
        corpus.mkdir()
        for index, sample in enumerate(make_sample_files()):
            (corpus / str(index)).write_bytes(sample)
        path = Path(directory, "model-00001-of-00002.gguf")
        options = ["-timeout=10", "-malloc_limit_mb=200", *sys.argv[1:], str(corpus)]
        atheris.Setup([sys.argv[0], *options], lambda data: assert_opens_or_raises(path, data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
