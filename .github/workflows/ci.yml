name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  steps:
    name: ${{ matrix.steps }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        steps: [test, package]
        include:
          - { os: ubuntu-latest, steps: lock lint docs }
          - { os: ubuntu-latest, steps: lowest }
    defaults:
      run:
        shell: bash
    env:
      PYTHON: python
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the package step installs from this clone's git URL
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run ${{ matrix.steps }}
      - name: The lock is current
        run: git diff --exit-code requirements.lock
