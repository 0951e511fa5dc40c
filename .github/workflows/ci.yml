name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  nox:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session:
          - conformance
          - tests
          - types
          - docs
          - lint
          - lowest
          - newest
          - released
          - cupy_names
          - plugin
          - extension
          - installs
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the session released reads the manual from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.session == 'newest'
        uses: mamba-org/setup-micromamba@v2
      - if: matrix.session == 'newest'
        run: micromamba --version # without it the session would skip
      - run: python run.py ${{ matrix.session }}
