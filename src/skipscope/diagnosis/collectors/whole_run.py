"""The facts about a run's data, evaluations and ranks. `watching` collects them, and has them judged."""

from typing import NamedTuple

from skipscope.graph.nodes import Line


class Moments(NamedTuple):
    mean: float
    std: float
    low: float
    high: float


class DataProfile(NamedTuple):
    """Of the examples that a model was given."""

    examples: int
    """With their repeats."""
    distinct: float
    inputs: Moments | None
    targets: Moments | None
    """Both are None for tokens and classes."""
    colours: tuple[tuple[float, float], ...]
    """For images, each channel's mean beside the others', and the standard error of that."""
    are_identifiable: bool
    """All were looked at, and each has so many different numbers that none recurs by chance."""
    neighbour_agreement: float | None
    """How well the nearest other input tells an example's target: 1 if exactly, and 0 if by chance."""


class TrainingData(NamedTuple):
    profile: DataProfile
    steps: int
    repeated: float
    """The share of the latest examples that it had trained on before."""
    relabelled: float | None
    """How often an input has come back with another target, relative to a target drawn at random."""
    losses: tuple[tuple[int, float], ...]
    """Each mean loss of a stretch, with its first step."""
    learns: bool


class Classes(NamedTuple):
    """How the predicted classes of an evaluation match its labels."""

    accuracy: float
    commonest: float
    """The share of the commonest label."""
    renumbered: float
    """The accuracy if each label stood for the class that is most often predicted for it."""
    renumbering: tuple[tuple[int, int], ...]
    """The labels that this changes, each with its class."""
    are_trained: bool
    """All those classes occur in the latest training steps."""


class EvaluatedSet(NamedTuple):
    """The batches that one loader, or one line, has given to a model in its latest evaluation of them."""

    line: Line | None
    profile: DataProfile
    seen: float
    """The share of its examples that the model has trained on."""
    has_own_loader: bool
    has_targets: bool
    is_fixed: bool
    """Each evaluation so far has had the same examples."""
    training_loss: float
    """As it was then."""
    losses: tuple[tuple[int, float], ...]
    """That of each evaluation so far, with the number of steps before it."""
    accuracies: tuple[float, ...]
    classes: Classes | None


class Evaluations(NamedTuple):
    training: TrainingData
    sets: tuple[EvaluatedSet, ...]
    validation: EvaluatedSet | None
    """The one whose loss counts as the validation loss."""
    has_held_out: bool
    """Some evaluation has been on examples that were not trained on."""
    saved_steps: frozenset[int]
    """Those after which the script has taken the model's `state_dict`."""
    is_final: bool
    """The script has ended by itself."""


class UsedCopy(NamedTuple):
    """After the training, the script has used another model of the same design, which no optimiser trains."""

    line: Line | None
    is_saved: bool
    """It was saved, and not called."""
    moved: float
    """Which part of the way from the first weights to the trained ones its weights have come."""
    likeness: float
    """The cosine between its weights and the trained ones."""
    was_validated: bool
    """The trained model has been evaluated too, on other examples."""


class Epoch(NamedTuple):
    first_batches: tuple[int, ...]
    """A hash of each."""
    batches: int
    """How many were read."""
    sampler_epoch: int | None
    """The number that a `DistributedSampler` has shuffled by."""
    draws: tuple[dict[str, int], ...]
    """For each worker, and each generator that its first batch has drawn from, a hash of those draws."""


class LoaderLog(NamedTuple):
    """The latest epochs of a loader that a run trains on. The last may still go on."""

    line: Line | None
    length: int | None
    workers: int
    is_shuffled: bool
    epochs: tuple[Epoch, ...]


class UnsyncedWrapper(NamedTuple):
    """A `DistributedDataParallel` holds a run's weights, but has averaged no gradient in so many steps."""

    steps: int
    ranks: int
    line: Line | None


class OtherRank(NamedTuple):
    """How a run compares with that of the next rank, after so many steps."""

    steps: int
    is_wrapped: bool
    """In `DistributedDataParallel`, with its usual averaging."""
    starts_alike: bool
    gap: float
    """The distance between their weights, relative to how far these have moved."""
    has_same_batches: bool
    has_communicated: bool
    """Some collective has run since the first step."""


class NeverTrained(NamedTuple):
    """A script has ended with no backward pass, although it has built an optimiser for a model in use."""

    line: Line | None
    calls: int
