# Never on pull_request: a fork's code must not reach a self-hosted runner. Only this repository's own
# branches can be pushed to or dispatched.
name: GPU
on:
  push:
    branches: ["**"]
  workflow_dispatch:
permissions:
  contents: read
concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    # Without a runner the job would wait for a day, then fail.
    if: vars.GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: scripts/test # with ccache on the runner, only changed kernels compile
      - run: .venv/bin/python tests/fuzz.py --device cuda --count 5000
      - name: Fail if the GPU tests were skipped for want of a GPU
        run: .venv/bin/awq-kernels check --device cuda
