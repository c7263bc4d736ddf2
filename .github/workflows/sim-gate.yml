# Runs the suites on the simulated accelerator, on a runner with no GPU.
name: Gate on sim

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: sim-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  suites:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        shard: [1/2, 2/2]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install torch==2.13.0
      - uses: ./
        with:
          expectations: reports/expected/reference.toml
          shard: ${{ matrix.shard }}

  gate:
    needs: suites
    # A job that is skipped would count as a success.
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install torch==2.13.0
      - uses: ./
        with:
          expectations: reports/expected/reference.toml
          extras: ""
          shard: gate
