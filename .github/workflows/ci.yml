name: CI
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: lint
          create-args: actionlint=1.7.12 shellcheck
          init-shell: none
      - run: micromamba run -n lint actionlint
      - run: sudo apt-get install --yes ccache
      - uses: actions/cache@v4
        with:
          path: ${{ runner.temp }}/ccache
          key: ccache-test-${{ github.sha }}
          restore-keys: ccache-test-
      - run: bash .ci/run
        env:
          CCACHE_DIR: ${{ runner.temp }}/ccache
          # pip prefers the +cpu build there to PyPI's, which brings gigabytes of CUDA libraries.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

  wheels:
    uses: ./.github/workflows/wheels.yml
