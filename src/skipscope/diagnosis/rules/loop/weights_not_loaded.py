"""The model does not have the weights that the script has loaded into it. Only `watch` sees this.

- The checkpoint's keys have other names than the model's, and `strict=False` has passed over them.
- The loaded weights were initialised again before the model was first called.

A load that only leaves out a new head, fills only an adapter, or is completed by a later one, is no fault.
"""

from skipscope.diagnosis.check import Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.checkpoints import ChangedSinceLoad, PartialLoad

CHECK = Check(__name__, Stage.MISTAKE, stops_learning=False)
UNUSED_KEYS = Message(
    Harm.MILD,
    "The load has used {{ used|spec(',') }} of the checkpoint's {{ given|plural('key') }}, and has left "
    "{{ missing|length|plural('parameter') }} as they were{% if renamed %}. The model has "
    "{{ renamed[0][0] }} where the checkpoint has {{ renamed[0][1] }}"
    "{% else %}: {{ missing|few }}{% endif %}.",
    "Rename the keys, or load them into the part of the model that they were saved from. Check the "
    "missing_keys that load_state_dict returns.",
)
INITIALISED_AGAIN = Message(
    Harm.MILD,
    "The weights that this line has loaded were replaced before the model's first call: {{ names|few }}.",
    "Initialise the model before the load, or only its new layers.",
)

_LARGEST_HEAD = 4
"""So many parameters may be left out on purpose, although the checkpoint has others like them."""


@CHECK.rule
def keys_differ(load: PartialLoad) -> Fault | None:
    """A library may offer a few tensors to the whole model, and then load them elsewhere, as peft does."""
    is_few = load.is_flat and 0 < load.given <= _LARGEST_HEAD and not load.renamed
    if (load.used or is_few) and len(load.renamed) <= _LARGEST_HEAD:
        return None
    return UNUSED_KEYS.at(None, load.line, **load._asdict())


@CHECK.rule
def initialised_again(load: ChangedSinceLoad) -> Fault | None:
    """A head, or the last few blocks, may be initialised again on purpose."""
    if len(load.unrelated) <= max(load.sampled / 2, 1):
        return None
    return INITIALISED_AGAIN.at(None, load.line, names=load.unrelated)
