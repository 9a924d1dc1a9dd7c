"""Fails unless a tag names the version in kernels_py/__init__.py."""

import argparse
import sys

from common import version

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tag")
    tag = parser.parse_args().tag
    if tag != f"v{version()}":
        sys.exit(f"the tag is {tag}, but kernels_py.__version__ makes it v{version()}")
