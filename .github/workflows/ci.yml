name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  HF_HUB_DISABLE_TELEMETRY: "1"
  # The runners have no GPU, and torch's CPU build is far smaller.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
      - name: Unpack the base branch
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
        run: mkdir "$RUNNER_TEMP/base" && git archive "$BASE" | tar -x -C "$RUNNER_TEMP/base"
      - name: Gate this tree's engine against the base branch's
        uses: ./
        with:
          plan: .ci/gate.toml
          extras: engine
          baseline: ref
          baseline-command: >-
            env PYTHONPATH=${{ runner.temp }}/base
            ${{ runner.temp }}/tokendyno/bin/python -P -m tokendyno
          candidate: ref
