"""Writes a pip index (PEP 503) for each toolkit, listing the wheels of every published GitHub release."""

import argparse
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from common import existing_file

PROJECT = "autoawq-kernels"
# Not the wheels up to 0.0.9, which were each for one Python and one torch.
WHEEL = re.compile(r"autoawq_kernels-[^-+]+\+(?P<toolkit>[a-z0-9]+)-cp3(?P<minor>\d+)-abi3-[^-]+\.whl")


def wheel_link(asset: dict[str, Any], python_minor: str) -> str:
    algorithm, _, digest = (asset.get("digest") or "").partition(":")
    if algorithm != "sha256":
        sys.exit(f"GitHub gives no SHA-256 digest for {asset['name']}; upload it again")
    url = quote(unquote(asset["browser_download_url"]), safe=":/")
    href, requires = escape(f"{url}#sha256={digest}"), escape(f">=3.{python_minor}")
    return f'<a href="{href}" data-requires-python="{requires}">{escape(asset["name"])}</a>'


def folder_link(name: str) -> str:
    return f'<a href="{name}/">{name}</a>'


def write_page(folder: Path, title: str, links: Iterable[str]) -> None:
    head = f'<head><meta charset="utf-8"><title>{title}</title></head>'
    lines = ["<!DOCTYPE html>", f"<html>{head}<body>", *(f"{link}<br>" for link in links), "</body></html>\n"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "index.html").write_text("\n".join(lines), encoding="utf-8")


def write_indexes(releases: Iterable[dict[str, Any]], site: Path) -> None:
    links = defaultdict(list)
    for asset in (asset for release in releases if not release["draft"] for asset in release["assets"]):
        if wheel := WHEEL.fullmatch(asset["name"]):
            links[wheel["toolkit"]].append(wheel_link(asset, wheel["minor"]))
    if not links:
        sys.exit("no published release has a wheel to list")
    write_page(site, f"Indexes of {PROJECT}", map(folder_link, sorted(links)))
    for toolkit, wheels in links.items():
        write_page(site / toolkit, toolkit, [folder_link(PROJECT)])
        write_page(site / toolkit / PROJECT, f"{PROJECT} for {toolkit}", wheels)
        print(f"{toolkit}: {len(wheels)} listed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "releases", type=existing_file, help="what `gh api --paginate --slurp` prints for the releases"
    )
    parser.add_argument("site", type=Path, help="where the pages go")
    arguments = parser.parse_args()
    pages = json.loads(arguments.releases.read_text(encoding="utf-8"))
    write_indexes((release for page in pages for release in page), arguments.site)
