# Tries the newest release of torch, so that a change in PyTorch shows here before it shows in a user's run.
name: Newest torch

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install tox
      - run: python -m tox -e torch-newest
      - name: Keep the reports
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: newest-torch-reports
          path: reports/latest/
