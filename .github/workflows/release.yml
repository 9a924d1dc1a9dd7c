name: Release
on:
  push:
    tags: ["v*"]
permissions: {}
jobs:
  tag:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: python3 scripts/release/check_tag.py "$GITHUB_REF_NAME"

  wheels:
    needs: tag
    permissions:
      contents: read
    uses: ./.github/workflows/wheels.yml

  unsuffixed:
    name: The sdist and PyPI's wheels
    needs: wheels
    runs-on: ubuntu-24.04
    env:
      TORCH_INDEX: https://download.pytorch.org/whl/cpu
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install -r scripts/release/requirements.txt
      - run: python -m pip install torch --index-url "$TORCH_INDEX"
      - run: python -m build --sdist --no-isolation --outdir pypi
      - uses: actions/download-artifact@v8
        with:
          pattern: wheel-cu130-*
          merge-multiple: true
          path: wheelhouse
      - run: python scripts/release/pypi_wheel.py wheelhouse/*.whl pypi
      - run: python scripts/release/smoke.py pypi/*manylinux*.whl --torch-index "$TORCH_INDEX"
      - uses: actions/upload-artifact@v7
        with:
          name: pypi
          path: pypi
          if-no-files-found: error

  github:
    needs: unsuffixed
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*+*.whl ./*.tar.gz
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}

  index:
    needs: github
    runs-on: ubuntu-24.04
    # One at a time, or an index made earlier could replace one that lists more releases.
    concurrency: index
    permissions:
      contents: read
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - run: gh api --paginate --slurp "repos/$GITHUB_REPOSITORY/releases" >releases.json
        env:
          GH_TOKEN: ${{ github.token }}
      - run: python3 scripts/release/index.py releases.json site
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site
      - uses: actions/deploy-pages@v5
        id: deploy

  pypi:
    # Off until this repository is a trusted publisher of the name, which is still the old package's.
    if: vars.PUBLISH_TO_PYPI == 'true'
    needs: github
    runs-on: ubuntu-24.04
    permissions:
      id-token: write
    environment: pypi
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: pypi
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
