name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make lint

  lane:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        lane: [cpu, nvidia, rocm, hcu]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make test LANE=${{ matrix.lane }}

  engines:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: make test-engines

  # The warm path rests on private APIs of torch, so the cpu lane also runs on its newest release.
  newest-torch:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install torch --index-url https://download.pytorch.org/whl/cpu
      - run: make test LANE=cpu

  # Runs where the repository variable HARDWARE is set, to a list such as
  # [{"runner": "h200", "require": "nvidia.cuda,nvidia.flash_mla,portable.triton"}].
  # Never for pull requests, whose code would run on our machines.
  hardware:
    if: ${{ vars.HARDWARE != '' && github.event_name == 'push' }}
    strategy:
      fail-fast: false
      matrix:
        machine: ${{ fromJSON(vars.HARDWARE || '[]') }}
    runs-on: [self-hosted, "${{ matrix.machine.runner }}"]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - run: make setup-dev
      - run: .venv/bin/hal verify --require "$REQUIRE" --junit verify.xml
        env:
          REQUIRE: ${{ matrix.machine.require }}
      - if: ${{ !cancelled() }}
        run: make test-gpu
      - if: ${{ always() }}
        uses: actions/upload-artifact@v4
        with:
          name: verify-${{ matrix.machine.runner }}
          path: verify.xml
