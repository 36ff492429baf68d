"""Networks whose weights have exactly the variances asked for."""

import torch
import torch.nn.functional as F
from torch import nn


def drawn(layer, weight_std, bias_std=0.0):
    layer = layer.double()
    weight = torch.randn_like(layer.weight)
    layer.weight.data = weight * weight_std / (weight.square().mean() * weight[0].numel()).sqrt()
    if layer.bias is not None:
        bias = torch.randn_like(layer.bias)
        bias = bias - bias.mean() if len(bias) > 1 else bias
        layer.bias.data = bias * bias_std / bias.square().mean().sqrt()
    return layer


def dense(fan_in, width, weight_std=2**0.5, bias_std=0.0):
    return drawn(nn.Linear(fan_in, width, bias=bias_std > 0), weight_std, bias_std)


def conv(channels, width, size=3, weight_std=2**0.5, bias_std=0.0, axes=2, **options):
    layer = getattr(nn, f"Conv{axes}d")(channels, width, size, bias=bias_std > 0, **options)
    return drawn(layer, weight_std, bias_std)


def mlp(features, depth, *, width=8, weight_std=2**0.5, bias_std=0.0, activation=nn.ReLU, outputs=1):
    layers = []
    for fan_in in [features] + [width] * (depth - 1):
        layers += [dense(fan_in, width, weight_std, bias_std), activation()]
    return nn.Sequential(*layers, dense(width, outputs, weight_std, bias_std))


class Apply(nn.Module):
    """`function(x, *modules)`"""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


def residual(*layers):
    return Apply(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def _carry_first(x, transform, gate):
    gate = torch.sigmoid(gate(x))
    carry = 1 - gate
    return F.relu(transform(x)) * gate + x * carry


def _carry_product_first(x, transform, gate):
    gate = gate(x).sigmoid()
    return (1 - gate) * x + gate * transform(x).relu()


HIGHWAYS = [
    _carry_first,
    _carry_product_first,
    lambda x, transform, gate: x + gate(x).sigmoid() * (transform(x).relu() - x),
    lambda x, transform, gate: torch.lerp(x, transform(x).relu(), gate(x).sigmoid()),
]


def highway(width, spelling=0, gate_bias=-1.0):
    gate = dense(width, width, 1.0, 1.0)
    nn.init.constant_(gate.bias, gate_bias)
    return Apply(HIGHWAYS[spelling], dense(width, width), gate)


def described(layers, shape, width=8):
    """The model for a list of layers in neural_tangents.json, and the shape of one output."""
    modules = []
    for layer in layers:
        match layer["op"]:
            case "repeat":
                module, shape = described(layer["body"] * layer["times"], shape)
            case "residual":
                module = residual(described(layer["branch"], shape)[0])
            case "dense":
                module, shape = dense(shape[0], width, layer["W_std"], layer["b_std"]), (width,)
            case "conv":
                options = {"stride": layer["stride"], "padding": layer["padding"].lower()}
                module = conv(shape[0], width, layer["kernel"], layer["W_std"], layer["b_std"], **options)
                shape = module(torch.zeros(1, *shape, dtype=torch.float64)).shape[1:]
            case "layer_norm":
                module = nn.LayerNorm(shape, layer["eps"], elementwise_affine=False)
            case "flatten":
                module, shape = nn.Flatten(), (torch.Size(shape).numel(),)
            case "global_avg_pool":
                module, shape = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), shape[:1]
            case name:
                module = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh}[name]()
        modules.append(module)
    return nn.Sequential(*modules), shape
