"""The tokens of a sequence come to look the same.

- The angle between them falls with depth, to a fifth or less.
- It is foretold to fall in the first steps of a post-norm language model whose norms will let next to
  nothing of a token through the skip connections. A skip that outweighs its branch, as in DeepNorm, prevents
  that, and a trial that learns overrules it.
- A less deep post-norm model counts if its tokens draw together, its trial fails, and new weights cure that.
"""

import math

import torch

from skipscope.diagnosis.check import ADD_SKIP, NEW_WEIGHTS, Check, Fault, Harm, Message, Stage
from skipscope.diagnosis.collectors.network import Network
from skipscope.diagnosis.collectors.remedies import Remedies
from skipscope.diagnosis.collectors.suspicion import Blame
from skipscope.graph.layers import norm
from skipscope.graph.merges import Merge
from skipscope.graph.topology import indexing_before
from skipscope.results.records import Fix, Layer
from skipscope.trials.result import TrialResult

CHECK = Check(
    __name__,
    Stage.DEGREE,
    after="vanishing_activations",
    explains=("collapse", "chaos", "rank_collapse"),
    is_repairable=True,
)
_PRE_NORM = Fix(kind="pre_norm")
ALIKE = Message(
    Harm.DEGREE,
    "The tokens of a sequence become alike at {{ row|layer }}: the angle between them falls from "
    "{{ start|degrees }} to {{ end|degrees }}. Attention averages them faster than the trunk keeps them "
    "apart.",
    "{% if has_skips %}put each norm inside its branch, and start the branches small."
    "{% else %}put a skip connection around each layer, with the norm inside the branch.{% endif %}",
)
DEEP_POST_NORM = Message(
    Harm.DEGREE,
    "From {{ row|layer }} on, {{ norms }} norms lie on the trunk, after the skip connections. Once the "
    "branches have grown, those carry only {{ carried|number }} of each token to the end. At the usual "
    "learning rates, the tokens of such a post-norm transformer become alike within the first steps.",
    "Put each norm inside its branch, as norm_first=True does, or use a low rate with a long warm-up.",
    (_PRE_NORM, Fix(kind="warmup")),
)
STALLED_POST_NORM = Message(
    Harm.DEGREE,
    "From {{ row|layer }} on, {{ norms }} norms lie on the trunk, after the skip connections. The angle "
    "between the tokens falls from {{ start|degrees }} to {{ end|degrees }}, and the run is slow to start: "
    "{{ trial|outcome }}. With new weights, {{ cure|outcome }}.",
    "put each norm inside its branch, as norm_first=True does.",
    (NEW_WEIGHTS, _PRE_NORM),
)

_FIRST_ROWS = 4
"""Tokens are furthest apart within this many rows, once their positions have been added."""
_FALL = 5
_COLLAPSED_ANGLE, _ERASED_ANGLE = math.radians(1), math.radians(0.05)
"""Where a fall is complete, in a fresh network and in a trained one."""
_LEAST_CARRIED = 2e-5
"""BERT, which is routine to train, carries ten times as much. Twice its depth needs special care."""
_LITTLE_CARRIED, _DRAWN_TOGETHER = 0.02, 0.75
"""Six post-norm blocks carry less than the first. The second is a fraction of the first angle."""


@CHECK.rule
def tokens_alike(network: Network, blame: Blame | None) -> Fault | None:
    """A fall that is complete, or that nothing opposes, counts whatever the risk score says."""
    angles = _token_angles(network)
    if len(angles) < 2 or not network.attentions:
        return None
    start, end = max(list(angles.values())[:_FIRST_ROWS]), list(angles.values())[-1]
    is_complete = end < (_ERASED_ANGLE if network.is_trained else _COLLAPSED_ANGLE)
    is_unopposed = network.attentions > 1 and not (network.has_skips or network.is_trained)
    if end >= start / _FALL or not (blame or is_complete or is_unopposed):
        return None
    row = next(row for row, angle in angles.items() if angle <= start / _FALL and row is not network.body[0])
    fault = ALIKE.at(row, start=start, end=end, has_skips=network.has_skips)
    fault = fault.with_fixes(NEW_WEIGHTS, _PRE_NORM if network.has_skips else ADD_SKIP)
    return fault.with_harm(Harm.FATAL, is_complete and blame)


@CHECK.rule
def deep_post_norm(network: Network) -> Fault | None:
    """Its tokens start apart, but the first steps add the same vector to all of them in every block."""
    norms, carried = _post_norms(network)
    return (
        DEEP_POST_NORM.at(norms[0], norms=len(norms), carried=carried) if carried < _LEAST_CARRIED else None
    )


@CHECK.rule
def stalled_post_norm(network: Network, remedies: Remedies, result: TrialResult) -> Fault | None:
    (norms, carried), cure = _post_norms(network), remedies.cure
    if not (cure and cure.trial.new_weights and carried < _LITTLE_CARRIED):
        return None
    angles = list(_token_angles(network).values())
    if not angles or angles[-1] > _DRAWN_TOGETHER * (start := max(angles[:_FIRST_ROWS])):
        return None
    values = {"start": start, "end": angles[-1], "trial": result.trial, "cure": cure.trial}
    return STALLED_POST_NORM.at(norms[0], norms=len(norms), **values)


def _post_norms(network: Network) -> tuple[list[Layer], float]:
    """The norms after a language model's skip connections, and the share of a token that those carry."""
    if not (network.attentions and network.head and len(network.head.features.shape) > 2):
        return [], 1.0
    norms = {
        node.inputs[0]: row
        for node, row in network.rows.items()
        if node.trunk and row.token_angle is not None and norm(node)
    }
    merges = (
        [each for each in network.merges if each.branches and each.chain.output in norms] if norms else []
    )
    return [norms[each.chain.output] for each in merges], math.prod(map(_share_of_skip, merges))


def _share_of_skip(merge: Merge) -> float:
    """In the normalised sum, once the branches' last layers give as much as the skip holds."""
    skips, branches = torch.eye(2, dtype=torch.float64)
    skip, branch = merge(skips, dict.fromkeys(merge.branches, branches)).tolist()
    return abs(skip) / (math.hypot(skip, branch) or 1.0) if branch else 1.0


def _token_angles(network: Network) -> dict[Layer, float]:
    """Along the trunk, until the model picks out some tokens, such as learned queries that start alike."""
    angles: dict[Layer, float] = {}
    body = set(network.body)
    for node, row in network.rows.items():
        if row.token_angle is None or row not in body:
            continue
        has_fewer = angles and math.prod(row.shape[:-1]) != math.prod(list(angles)[-1].shape[:-1])
        if has_fewer and node.inputs and indexing_before(node.inputs[0]):
            break
        angles[row] = row.token_angle
    return angles
