# This workflow has not yet been run, so Windows and macOS are untested. .ci/run is the check that has.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: runner.os == 'Linux'
        run: python start.py lint
      - run: python start.py test
      # Elsewhere, the tests that need llama.cpp skip.
      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: llama
          create-args: --channel conda-forge llama.cpp=*=cpu*
          init-shell: none
      - if: runner.os == 'Linux'
        run: echo "$HOME/micromamba/envs/llama/bin" >> "$GITHUB_PATH"
      - run: python start.py test -m slow
