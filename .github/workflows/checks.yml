name: Checks

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install
        run: bash .ci/run tools environment
        env:
          # PyTorch's CPU build, which is gigabytes smaller than its default one.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - name: Tests
        run: bash .ci/run tests
      - name: Linters, types and documentation
        run: bash .ci/run lint types docs workflows
      - name: Packages
        run: bash .ci/run wheel from_git
      - name: Sanitizers
        run: bash .ci/run c_address c_threads
      - name: Other compilers and platforms
        run: bash .ci/run c_clang c_neon c_old_cpu c_windows
