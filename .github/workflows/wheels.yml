# Pull requests and releases build in the same way, so that a release is never the first try.
name: Wheels
on:
  workflow_call:
permissions:
  contents: read
defaults:
  run:
    shell: bash
jobs:
  wheel:
    name: ${{ matrix.toolkit }} on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        # Not windows-latest: CUDA 12.8 and 13.0 accept no Visual Studio after 2022.
        os: [ubuntu-24.04, windows-2022]
        toolkit: [cu128, cu130]
        torch: [cpu]
        include:
          # Only ROCm's torch has the HIP runtime that this wheel needs in order to load.
          - { os: ubuntu-24.04, toolkit: rocm71, torch: rocm7.1 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 150
    env:
      TOOLKIT: ${{ matrix.toolkit }}
      TORCH_INDEX: https://download.pytorch.org/whl/${{ matrix.torch }}
    steps:
      - name: Make room for ROCm
        if: startsWith(matrix.toolkit, 'rocm')
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        id: oldest
        with:
          python-version: "3.10"
          update-environment: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - run: python -m pip install cibuildwheel==4.4.0 -r scripts/release/requirements.txt
      # A release compiles everything itself.
      - uses: actions/cache@v4
        if: runner.os == 'Linux' && startsWith(matrix.toolkit, 'cu') && github.ref_type != 'tag'
        with:
          path: ${{ runner.temp }}/ccache
          key: ccache-${{ matrix.toolkit }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.toolkit }}-
      - run: python scripts/release/cibuild.py "$TOOLKIT"
        env:
          CCACHE_DIR: ${{ runner.temp }}/ccache
      - run: python scripts/release/audit.py "$TOOLKIT" wheelhouse/*.whl
      - name: Smoke test on the oldest Python and torch
        run: >-
          python scripts/release/smoke.py wheelhouse/*.whl
          --python "$OLDEST" --torch torch==2.10.0 --torch-index "$TORCH_INDEX"
        env:
          OLDEST: ${{ steps.oldest.outputs.python-path }}
      - name: Smoke test on the newest torch
        run: python scripts/release/smoke.py wheelhouse/*.whl --torch-index "$TORCH_INDEX"
      - uses: actions/upload-artifact@v7
        with:
          name: wheel-${{ matrix.toolkit }}-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error
          retention-days: 7
