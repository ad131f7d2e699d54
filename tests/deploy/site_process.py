"""A site in a process of its own. It notes in `asked` each manifest that it is asked to approve."""

import sys
from pathlib import Path

import fedweave as fw
from tests.deploy.operators import readings

address, name, home = *sys.argv[1:3], Path(sys.argv[3])


def approve(review):
    with open(home / name / "asked", "a") as file:
        print(review.manifest.run, file=file)
    return True


parts = home / name, home / "roster.toml", readings().select([name]), home / f"at-{name}"
policy = sys.argv[4] if sys.argv[4:] else None
fw.deploy.Site(address, *parts, approve=approve, policy=policy).run(patience=60)
