"""Targets that the model cannot work out from its inputs."""

import torch

from benchmarks.pairs.held_out.common import COUNT, WORDS, adam, road_net, roads, ticket_net, tickets, wines
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import case, classification, detection


@case("not_learning")
def features_sorted_and_labels_not(fixed):
    """The table of features is sorted by one column after the labels were taken from it."""
    (x, y), model = wines(), mlp(11, 48, 32, 6)
    order = x[:, 0].argsort()
    mixed = torch.randperm(COUNT)
    return classification((x[order][mixed], (y[order] if fixed else y)[mixed]), model, adam(model), 150)


@case("not_learning")
def images_rotated_without_masks(fixed):
    """Images and masks each draw their own random flips and rotations."""

    def augment(images, draws):
        return torch.stack(
            [
                each.rot90(k, (1, 2)).roll(shift, 2)
                for each, (k, shift) in zip(images, draws.tolist(), strict=True)
            ]
        )

    (x, y), model = roads(), road_net()
    draws, other_draws = torch.randint(8, (2, COUNT, 2))
    data = augment(x, draws), augment(y, draws if fixed else other_draws)
    return detection(data, model, adam(model, 1e-2), 120, size=16)


@case("not_learning", "collapse", "bad_data")
def every_word_looked_up_as_unknown(fixed):
    """The vocabulary is keyed by strings and asked for numbers, so each word becomes the unknown one."""
    (x, y), model = tickets(), ticket_net()
    vocabulary = {str(word): word for word in range(WORDS)}
    x.apply_(lambda word: vocabulary.get(str(word) if fixed else word, WORDS - 1))
    return classification((x, y), model, adam(model, 1e-2), 120)
