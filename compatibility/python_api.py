"""Fails if the Python SDK breaks the released one: python_api.py RELEASED_SRC CURRENT_SRC.

`griffe check` does the same, but only between git commits.
"""

import sys

import griffe


def main(released: str, current: str) -> int:
    old, new = (
        griffe.load("watchgate", search_paths=[folder], resolve_aliases=True)
        for folder in (released, current)
    )
    # griffe takes the right-hand side of `self.name = ...` for a part of the API.
    breaks = [
        change
        for change in griffe.find_breaking_changes(old, new)
        if change.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE
    ]
    for change in breaks:
        print(change.explain(), file=sys.stderr)
    return 1 if breaks else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
