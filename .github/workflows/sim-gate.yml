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
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 45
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
