# Runs the suites on real GPUs and gates on the report.
# It needs a self-hosted runner labelled `gpu`, or whatever the repository variable GPU_RUNNER_LABEL says.
# It uses that runner's own Python and torch, on any number of GPUs.
name: GPU gate

# Not on pull requests: those would run a stranger's code on your own machine.
on:
  push:
    branches: [main]
  merge_group:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-gate-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on:
      - self-hosted
      - linux
      - ${{ vars.GPU_RUNNER_LABEL || 'gpu' }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Show the GPUs
        run: nvidia-smi
      - name: Install tox
        run: python -m pip install tox
      - name: Run the suites and the gate
        run: python -m tox -e gpu -- --annotate
      - name: Put the summary on the job page
        if: always() && hashFiles('reports/latest/summary.md') != ''
        run: cat reports/latest/summary.md >> "$GITHUB_STEP_SUMMARY"
      - name: Keep the reports
        if: always()
        uses: actions/upload-artifact@v6
        with:
          name: fsdp-conformance-report
          path: reports/latest/
