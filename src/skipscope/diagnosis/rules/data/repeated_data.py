"""Workers, epochs or ranks repeat the same examples or random draws, or most of the data is never read.

- Each worker of an `IterableDataset` yields all of it.
- The workers draw the same random numbers as each other, or the same in each epoch.
- A shuffled loader has the same order in each epoch, as a `DistributedSampler` has without `set_epoch`.
- The loader is started again before it is half read, and gives the same batches each time.
- Two ranks train on the same batches.

Only `watch` sees these. The workers' draws are seen only where they are forked, as they are on Linux.
"""

from itertools import pairwise

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Part, Stage
from skipscope.diagnosis.collectors.loop import OFTEN
from skipscope.diagnosis.collectors.whole_run import LoaderLog, OtherRank

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
SAME_BATCHES = Message(
    Harm.MILD,
    "The loader's {{ workers }} workers all give the same batches, so each comes {{ workers }} times in a "
    "row.",
    "Have each worker take its own share of the data, by get_worker_info().id, and give each its own seed.",
)
SAME_DRAWS = Message(
    Harm.MILD,
    "The data set draws from {{ generator }}, which gives the same numbers in each "
    "{{ 'epoch' if by_epoch else 'worker' }}, so its random choices and augmentations repeat.",
    "Seed it in worker_init_fn from torch.initial_seed(), which differs between workers and epochs.",
)
SAME_ORDER = Message(
    Harm.MILD,
    "The loader is shuffled, but has the same order in each epoch.",
    "{{ 'Call sampler.set_epoch(epoch) before each epoch' if is_distributed else 'Set the seed once, before "
    "the first epoch' }}.",
)
NEVER_READ = Message(
    Harm.MILD,
    "The loader is started again after {{ read|spec(',') }} of its {{ length|spec(',') }} batches, "
    "and gives the same each time, so the rest of the data is never read.",
    "Keep one iterator until it is exhausted, or pass shuffle=True.",
)
SAME_ON_RANKS = Message(
    Harm.MILD,
    "Two ranks train on the same batches, so the second adds nothing.",
    "Give the loader a DistributedSampler, or each rank its own share or seed.",
)

_FEWEST_BATCHES = 4


@CHECK.rule
def workers_give_the_same(log: LoaderLog) -> Fault | None:
    batches = max((each.first_batches for each in log.epochs), key=len)
    repeats = sum(first == second for first, second in pairwise(batches))
    is_found = log.workers > 1 and len(set(batches)) > 1 and repeats >= max(len(batches) // 2, OFTEN)
    return SAME_BATCHES.at(None, log.line, Part.LOADER, workers=log.workers) if is_found else None


@CHECK.rule
def same_draws(log: LoaderLog) -> Fault | None:
    workers, epochs = log.epochs[0].draws, [each.draws[0] for each in log.epochs[:OFTEN] if each.draws]
    for draws, is_by_epoch, fewest in (workers, False, 2), (epochs, True, OFTEN):
        for generator, first in draws[0].items() if len(draws) >= fewest else ():
            if all(each.get(generator) == first for each in draws):
                return SAME_DRAWS.at(None, log.line, Part.LOADER, generator=generator, by_epoch=is_by_epoch)
    return None


def _start_alike(log: LoaderLog) -> bool:
    starts = {each.first_batches[:1] for each in log.epochs}
    return len(log.epochs) >= OFTEN and len(starts) == 1 and () not in starts


@CHECK.rule
def never_read(log: LoaderLog) -> Fault | None:
    read = max(each.batches for each in log.epochs)
    if len(log.epochs) > OFTEN and _start_alike(log) and 2 * read <= (log.length or 0):
        return NEVER_READ.at(None, log.line, Part.LOADER, read=read, length=log.length)
    return None


@CHECK.rule
def same_order(log: LoaderLog) -> Fault | None:
    """Batches that are all alike, as those of a placeholder are, have no order."""
    numbers, first = {each.sampler_epoch for each in log.epochs}, log.epochs[0].first_batches
    is_distributed = None not in numbers
    is_same = len(numbers) == 1 if is_distributed else _start_alike(log) and len(set(first)) > 1
    if log.is_shuffled and is_same and len(log.epochs) >= OFTEN and (log.length or 0) >= _FEWEST_BATCHES:
        return SAME_ORDER.at(None, log.line, Part.LOADER, is_distributed=is_distributed)
    return None


@CHECK.rule
def same_on_ranks(other: OtherRank) -> Fault | None:
    return SAME_ON_RANKS.at(None, Part.LOADER) if other.is_wrapped and other.has_same_batches else None
