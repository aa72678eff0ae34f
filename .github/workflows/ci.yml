name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.15"] # the oldest and the latest supported
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      - run: bash .ci/run

  default-tests:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: The README's first command
        run: |
          pip install .
          quantlane run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" | tee output.txt
          grep -q Paris output.txt
      - run: pip install ".[test]" torch transformers accelerate peft sentencepiece
      - run: pytest -q --devices cpu
