"""Each process under torchrun compares a sharded model with its plain twin."""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import skipscope
from tests.devices import replicated
from tests.devices.networks import INPUTS, LABELS, codes, mlp


def sharded(depth, *, each_layer=True):
    model = mlp(depth)
    for layer in model if each_layer else ():
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=MESH)
    return fully_shard(model, mesh=MESH)


def step(model, optimizer):
    optimizer.zero_grad()
    F.cross_entropy(model(INPUTS), LABELS).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # older releases add gloo's gradients up
    optimizer.step()


def require_same_weights(model, plain):
    whole = {name: each.full_tensor() for name, each in model.state_dict().items()}
    torch.testing.assert_close(whole, dict(plain.state_dict()))


def check_verdicts():
    for depth, verdict in ((2, "healthy"), (12, "failing")):
        expected = skipscope.diagnose(mlp(depth), INPUTS, labels=LABELS)
        for each_layer in (True, False):
            model = sharded(depth, each_layer=each_layer)
            if not each_layer:
                model(INPUTS)  # which leaves the root's weights gathered
            found = skipscope.diagnose(model, INPUTS, labels=LABELS)
            assert found.verdict == verdict
            assert (codes(found), found.checked) == (codes(expected), expected.checked)
            assert found.measured.layers == expected.measured.layers
            assert found.predicted.layers == expected.predicted.layers
    assert skipscope.measure(sharded(2), INPUTS).layers == skipscope.measure(mlp(2), INPUTS).layers
    assert skipscope.seed_risk(lambda: sharded(12), INPUTS, seeds=1).failing == 1


def check_a_trial_in_the_middle_of_training():
    """The processes have batches of their own and take different numbers of steps."""
    models = sharded(2), mlp(2)
    optimizers = [torch.optim.Adam(each.parameters(), 1e-2) for each in models]
    own, losses = slice(dist.get_rank(), None, 2), []
    for model, optimizer in zip(models, optimizers, strict=True):
        step(model, optimizer)
        options = {"labels": LABELS[own], "optimizer": optimizer, "steps": 3 + dist.get_rank()}
        losses.append(skipscope.diagnose(model, INPUTS[own], predict=False, **options).trial.losses)
        step(model, optimizer)
    assert losses[0] == pytest.approx(losses[1], rel=1e-5), losses
    require_same_weights(*models)


def check_a_watch():
    """Only one process is watched, so that any collective of the watcher's would hang both."""
    for depth, found in ((2, []), (12, ["collapse"])):
        models, run = [sharded(depth), sharded(depth)], skipscope.watch(every=20)
        for model, block in zip(
            models, (nullcontext(), nullcontext() if dist.get_rank() else run), strict=True
        ):
            optimizer = torch.optim.Adam(model.parameters(), 1e-2 if depth == 2 else 1e-4)
            with block:
                for _ in range(41):
                    step(model, optimizer)
        shards = ([each.to_local() for each in model.parameters()] for model in models)
        torch.testing.assert_close(*shards, rtol=0, atol=0)
        if not dist.get_rank():
            assert (
                run.verdict
                and [each.code for each in run.findings] == found
                and "the loss" in run.report.checked
            ), run
            assert {each.step for each in run.report.models[0].samples if each.angle} == {0, 10, 20, 40}


def check_refusals():
    model = sharded(12)
    with pytest.raises(skipscope.ModelError, match="Repair the plain model first, and shard it afterwards"):
        skipscope.repair(model, INPUTS)
    with pytest.raises(skipscope.ModelError, match="Cannot train a model whose weights are sharded"):
        skipscope.train(model, (INPUTS, LABELS))
    require_same_weights(model, mlp(12))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    MESH = init_device_mesh("cpu", (dist.get_world_size(),))
    check_verdicts()
    check_a_trial_in_the_middle_of_training()
    check_a_watch()
    check_refusals()
    replicated.check()
    dist.barrier()
    dist.destroy_process_group()
    print("passed", flush=True)
    os._exit(0)  # a device mesh keeps gloo's threads alive, and they can abort an interpreter that shuts down
