"""Losses in which one term drowns the others."""

from torch.distributions import Normal
from torch.nn import functional as F
from torch.optim import Adam, AdamW

from benchmarks.pairs.held_out.common import adam, road_net, roads, spectra, ticket_net, tickets
from benchmarks.pairs.networks import Net, mlp
from benchmarks.pairs.registry import case, classification, detection, first, regression


@case("unbalanced_loss")
def coupled_decay_at_value_for_adamw(fixed):
    """A weight decay of 0.1, usual with AdamW, is given to Adam, which adds it to the gradient."""
    model = ticket_net()
    optimizer = (AdamW if fixed else Adam)(model.parameters(), 1e-2, weight_decay=0.1)
    return classification(tickets(), model, optimizer, 150)


@case("unbalanced_loss")
def latent_divergence_summed_over_batch(fixed):
    """A variational autoencoder of spectra averages its error and sums its divergence."""

    def run(net, x):
        mean, log_std = net.encoder(x).chunk(2, 1)
        code = Normal(mean, log_std.exp()).rsample() if net.training else mean
        return net.decoder(code), 0.5 * (mean**2 + (2 * log_std).exp() - 1) - log_std

    def loss(outputs, targets):
        reduction = "sum" if fixed else "mean"
        return F.mse_loss(outputs[0], targets, reduction=reduction) + outputs[1].sum()

    model = Net(run, encoder=mlp(20, 32, 8), decoder=mlp(4, 32, 20))
    return regression(spectra(), model, adam(model), 200, loss, pick=first)


@case("unbalanced_loss")
def mask_area_prior_summed(fixed):
    """A penalty on the predicted area is summed over pixels beside a mean cross-entropy."""

    def loss(logits, masks):
        area = logits.sigmoid().mean() if fixed else logits.sigmoid().sum()
        return F.binary_cross_entropy_with_logits(logits, masks) + 0.1 * area

    model = road_net()
    return detection(roads(), model, adam(model, 1e-2), 120, loss, size=16)
