"""Fails if a test run, given as JUnit XML, skipped a test for a reason that allowed-skips.txt lacks."""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree

lines = Path(__file__).with_name("allowed-skips.txt").read_text().splitlines()
allowed = [re.compile(line) for line in lines if line and not line.startswith("#")]
# A whole file's reason is only in the element's text.
reasons = {f"{each.get('message')} {each.text}" for each in ElementTree.parse(sys.argv[1]).iter("skipped")}
if others := sorted(reason for reason in reasons if not any(each.search(reason) for each in allowed)):
    sys.exit("\n".join(["Tests were skipped for reasons that .ci/allowed-skips.txt lacks:", *others]))
