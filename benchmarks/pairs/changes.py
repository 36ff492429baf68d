"""How the findings on all pairs differ from those in findings.json. The unseen ones are only counted."""

import argparse
import json
import logging
import warnings
from pathlib import Path

import torch

from benchmarks.pairs import GROUPS, cases
from benchmarks.pairs.__main__ import describe, diagnose, watch
from skipscope.files import write_text

STORED = Path(__file__).with_name("findings.json")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pairs.changes", description=__doc__)
    parser.add_argument("--group", choices=GROUPS, help="run only this group")
    parser.add_argument("--store", action="store_true", help="store the new findings")
    options, stored = parser.parse_args(), json.loads(STORED.read_text())
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("skipscope.watch").disabled = True
    for group in [options.group] if options.group else GROUPS:
        found = {
            f"{judge.__name__} {group} {name} {'fixed' if fixed else 'broken'}": describe(*judge(case(fixed)))
            for name, case in cases(group).items()
            for judge in ((watch,) if case(False).step else (watch, diagnose))
            for fixed in (False, True)
        }
        changed = [key for key in found if found[key] != stored.get(key)]
        print(f"{group}: {len(changed)} of {len(found)} changed", flush=True)
        for key in changed if group != "unseen" else ():
            print(f"  {key}: {stored.get(key)} became {found[key]}")
        if options.store:
            stored |= found
            write_text(STORED, json.dumps(stored, indent=0, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
