# Sets Fissure up as a user would, and runs the tests, on each system.
name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  tests:
    name: ${{ matrix.system }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, windows-2025, macos-15]
        python: ["3.11"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - name: Test, lint and try the wheel
        if: runner.os == 'Linux'
        run: .ci/run
      - name: Open every format from a wheel and from a git URL
        if: runner.os == 'Linux'
        run: .venv/bin/python -m scripts.check_installs
      - name: Test
        if: runner.os != 'Linux'
        run: python bootstrap.py test -m "not gpu" # a Mac runner claims a GPU that it cannot use
