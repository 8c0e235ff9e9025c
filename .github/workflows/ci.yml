# This workflow has not yet been run. .ci/run and .ci/full are the checks that have.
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
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.os == 'ubuntu-latest'
        run: python start.py lint
      - run: python start.py test
      # Elsewhere, the tests that need llama.cpp skip.
      - if: matrix.os == 'ubuntu-latest'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: llama
          create-args: --channel conda-forge llama.cpp=*=cpu*
          init-shell: none
      - if: matrix.os == 'ubuntu-latest'
        run: echo "$HOME/micromamba/envs/llama/bin" >> "$GITHUB_PATH"
      - run: python start.py test -m slow

  wheels:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python start.py wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
          if-no-files-found: error
