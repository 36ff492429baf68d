"""Sound training jobs whose inputs hold indices, or that use an accelerator's own machinery.

`JOBS[name](device)` seeds the generators, trains a new model, and returns its flat weights on the CPU.
This imports the stand-in, which changes PyTorch for good.
"""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from tests.devices import stand_in

STEPS = 70
JOBS = {}


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


@cache
def digits(device):
    pixels, labels = load_digits(return_X_y=True)
    return torch.tensor(pixels / 8 - 0.6, dtype=torch.float32).to(device), torch.tensor(labels).to(device)


def random_batch(device, size=64):
    inputs, labels = digits(device)
    chosen = torch.randint(len(inputs), (size,), device=device)
    return inputs[chosen], labels[chosen]


def flat_weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()]).cpu()


def job(build, *, name=None, steps=STEPS, scaled=False):
    """Register the usual loop. `build(device)` gives a model, and a function for its next loss."""

    def train(device, losses=None):
        """Each step's loss is appended to `losses`, and stays on the device."""
        torch.manual_seed(0)
        model, next_loss = build(device := torch.device(device))
        optimizer = torch.optim.AdamW(model.to(device).parameters(), 3e-3)
        scaler = torch.amp.GradScaler(device.type, enabled=scaled)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = next_loss()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if losses is not None:
                losses.append(loss.detach())
        return flat_weights(model)

    JOBS[name or build.__name__] = train
    return build


def digit_graph(device):
    """The nodes' features, their labels, and the five nearest neighbours of each."""
    inputs, labels = (each[:500] for each in digits(device))
    return inputs, labels, torch.cdist(inputs, inputs).topk(5, largest=False).indices


@job
def graph_nodes(device):
    """A graph convolution over a list of edges, shaped (2, edges)."""

    def gather_neighbours(x, edges):
        sources, targets = edges
        degrees = x.new_zeros(len(x)).scatter_add_(0, targets, x.new_ones(len(targets)))
        weights = (degrees[sources] * degrees[targets]).rsqrt()
        return torch.zeros_like(x).index_add_(0, targets, x.index_select(0, sources) * weights[:, None])

    def forward(net, x, edges):
        return gather_neighbours(net.head(gather_neighbours(net.first(x), edges).relu()), edges)

    inputs, labels, nearest = digit_graph(device)
    edges = torch.stack([nearest.flatten(), torch.arange(len(inputs), device=device).repeat_interleave(5)])
    model = Net(forward, first=nn.Linear(64, 32), head=nn.Linear(32, 10))
    return model, lambda: F.cross_entropy(model(inputs, edges), labels)


@job
def graph_by_hand(device):
    def forward(net, x, nearest):
        return net.head(F.relu(net.first(x))[nearest].mean(1))

    inputs, labels, nearest = digit_graph(device)
    model = Net(forward, first=nn.Linear(64, 32), head=nn.Linear(32, 10))
    return model, lambda: F.cross_entropy(model(inputs, nearest), labels)


@partial(job, steps=130)
def bags(device):
    def forward(net, ids, offsets):
        return net.head(net.bag(ids, offsets))

    def next_loss():
        inputs, labels = random_batch(device)
        counts = (inputs > 0.5).sum(1)
        return F.cross_entropy(model((inputs > 0.5).nonzero()[:, 1], counts.cumsum(0) - counts), labels)

    model = Net(forward, bag=nn.EmbeddingBag(64, 32), head=nn.Linear(32, 10))
    return model, next_loss


@job
def in_batch_pairs(device):
    def forward(net, x, partners):
        hidden = net.body(x)
        return net.head(0.9 * hidden + 0.1 * hidden[partners])

    def next_loss():
        inputs, labels = random_batch(device)
        return F.cross_entropy(model(inputs, torch.randperm(64, device=device)), labels)

    model = Net(forward, body=nn.Sequential(nn.Linear(64, 64), nn.ReLU()), head=nn.Linear(64, 10))
    return model, next_loss


@job
def binary(device):
    def next_loss():
        inputs, labels = random_batch(device)
        return F.binary_cross_entropy(model(inputs)[:, 0], (labels > 4).float())

    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())
    return model, next_loss


@job
def experts(device):
    def next_loss():
        ids = (torch.arange(16, device=device) + torch.randint(50, (16, 1), device=device)) % 50
        with torch.autocast(device.type, torch.bfloat16):
            return model(input_ids=ids, labels=ids).loss

    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=50, num_hidden_layers=1, num_local_experts=4, **sizes)
    model = transformers.MixtralForCausalLM(config)
    return model, next_loss


@job
def packed_lstm(device):
    def forward(net, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return net.head(net.lstm(packed)[1][0][-1])

    def next_loss():
        inputs, labels = random_batch(device)
        return F.cross_entropy(model(inputs.view(-1, 8, 8), torch.randint(6, 9, (64,))), labels)

    model = Net(forward, lstm=nn.LSTM(8, 64, 2, batch_first=True, dropout=0.1), head=nn.Linear(64, 10))
    return model, next_loss


def mixed_precision(dtype, device):
    def next_loss():
        inputs, labels = random_batch(device)
        with torch.autocast(device.type, dtype):
            return F.cross_entropy(model(inputs.view(-1, 1, 8, 8)), labels)

    body = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()
    model = nn.Sequential(*body, nn.Linear(576, 10))
    return model, next_loss


job(partial(mixed_precision, torch.bfloat16), name="bfloat16")
job(partial(mixed_precision, torch.float16), name="float16", scaled=True)


@partial(job, steps=45)
def detector(device):
    """torchvision's Faster R-CNN, with a tiny backbone and head."""
    from torchvision.models.detection import faster_rcnn, rpn

    def next_loss():
        inputs, labels = random_batch(device, 2)
        images = F.pad(F.interpolate(inputs.view(-1, 1, 8, 8) / 2 + 0.3, 16), (8,) * 4).expand(-1, 3, -1, -1)
        return sum(
            model(list(images), [{"boxes": box, "labels": each[None] + 1} for each in labels]).values()
        )

    stand_in.offer("torchvision")
    box = torch.tensor([[8.0, 8, 24, 24]], device=device)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU())
    backbone.out_channels = 8
    model = faster_rcnn.FasterRCNN(
        backbone,
        min_size=32,
        max_size=32,
        rpn_anchor_generator=rpn.AnchorGenerator(((16,),), ((1.0,),)),
        box_head=faster_rcnn.TwoMLPHead(8 * 7 * 7, 32),
        box_predictor=faster_rcnn.FastRCNNPredictor(32, 11),
    )
    return model, next_loss


def captured_step(device, losses=None):
    """The whole step is one graph, as in PyTorch's own recipe. It runs only on the stand-in."""

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, capturable=True)
    inputs, labels = random_batch(device)
    for _ in range(3):
        step()
    with stand_in.capturing() as graph:
        loss = step()
    for _ in range(STEPS):
        for static, new in zip((inputs, labels), random_batch(device), strict=True):
            static.copy_(new)
        graph.replay()
        if losses is not None:
            losses.append(loss.clone())
    return flat_weights(model)


JOBS["captured_step"] = captured_step
