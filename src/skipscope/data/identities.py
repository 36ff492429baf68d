"""Names for examples that stay the same when others are added or removed."""

import os
import zlib
from collections import Counter

import torch

from skipscope.data.splits import ImageFiles, Split, Tensors

MOST_EXAMPLES = 10**7


def identities(split: Split) -> list[str]:
    """Checksums of the rows, or of the files' names. Equal ones are numbered. A user's Dataset has none."""
    if len(split) > MOST_EXAMPLES or not isinstance(split, ImageFiles | Tensors):
        return []
    if isinstance(split, ImageFiles):
        sums = [zlib.crc32(os.fsencode(f"{path.parent.name}/{path.name}")) for path in split.paths]
    else:
        rows = split.inputs.detach().cpu().reshape(len(split), -1).contiguous().view(torch.uint8)
        sums = list(map(zlib.crc32, rows.numpy()))
    names, seen = [], Counter[int]()
    for each in sums:
        names.append(f"{each:08x}{seen[each] or ''}")
        seen[each] += 1
    return names
