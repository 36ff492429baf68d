"""What skipscope relies on in PyTorch's private interfaces, all of which `_torch.py` holds."""

import re
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed.fsdp
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from skipscope._utils import _torch
from skipscope._utils.wrapping import wrapped


class Writes(_torch.DispatchMode):
    def __init__(self):
        super().__init__()
        self.written = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.written += map(id, _torch.written_arguments(func, args, kwargs or {}))
        return func(*args, **kwargs or {})


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **kwargs or {})


def test_no_other_file_uses_a_private_interface():
    private = re.compile(
        r"(?<![\"'])\btorch(\.\w+)*\._[a-zA-Z]|(?<!self)\._(base|version|schema|modules|parameters|buffers)\b"
    )
    files = Path(_torch.__file__).parents[1].rglob("*.py")
    assert [each.name for each in files if private.search(each.read_text(encoding="utf-8"))] == ["_torch.py"]


def test_a_dispatch_mode_sees_writes_unless_it_is_suspended():
    a, b, c, d = (torch.zeros(2) for _ in range(4))
    with Writes() as mode:
        torch._foreach_add_([a], 1)
        torch.add(a, d, out=b)
        with _torch.without_dispatch_modes():
            d.add_(1)
        with _torch.DisableTorchDispatch():
            d.add_(1)
        c.mul_(d)
    assert mode.written == [id(a), id(b), id(c)]


def test_versions_and_bases():
    tensor = torch.zeros(2)
    view = tensor[:1].add_(1)
    assert _torch.view_base(view) is _torch.view_base(tensor) is tensor
    assert _torch.version(tensor) == 1
    _torch.set_version(tensor, 0)
    assert _torch.version(view) == 0


def test_the_tables_of_hooks_and_tensors_are_the_live_ones():
    norm = nn.BatchNorm1d(1)
    parameters, buffers = _torch.tensor_tables(norm)
    assert (parameters["bias"], buffers["running_var"]) == (norm.bias, norm.running_var)
    norm.bias.register_hook(lambda gradient: 2 * gradient)
    norm.bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.zero_())
    for table in _torch.tensor_hooks(norm.bias):
        table.clear()
    norm.bias.sum().backward()
    assert norm.bias.grad == 1


def test_the_tables_of_forward_hooks_are_the_live_ones():
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda *_: 1 / 0)
    layer.register_forward_hook(lambda *_: 1 / 0)
    for table in _torch.forward_hooks(layer):
        table.clear()
    assert layer(1) == 1


def test_attention_is_seen_operator_by_operator():
    x, weight = torch.randn(3, 2, 4), torch.randn(12, 4)
    args = x, x, x, 4, 2, weight, None, None, None, False, 0.0, weight[:4], None
    with Calls() as mode:
        found = _torch.decomposed_attention(*args)[0]
        with _torch.DisableTorchFunction():
            expected = F.multi_head_attention_forward(*args)[0]
    assert "linear" in mode.names
    assert "multi_head_attention_forward" not in mode.names
    assert torch.equal(found, expected)


def test_the_inside_of_a_custom_function_is_told_from_no_grad():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + _torch.in_custom_function()

    assert Asks.apply(torch.zeros(())) == 1
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not _torch.in_custom_function()


def test_a_new_iterator_leaves_the_loaders_own_alone():
    loader = torch.utils.data.DataLoader(range(3), None)
    own, new = iter(loader), _torch.new_iterator(loader)
    assert isinstance(own, _torch.LoaderIterator) and (list(new), list(own)) == ([0, 1, 2], [0, 1, 2])


def test_an_active_dispatch_mode_is_seen():
    with Writes():
        assert _torch.has_dispatch_mode(Writes)
    assert not _torch.has_dispatch_mode(Writes)


def test_wrappers_are_named_and_run_eagerly():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    compiled = torch.compile(nn.Sequential(layer), backend=lambda graph, inputs: 1 / 0)
    names = [name for each in (compiled, checkpoint_wrapper(layer)) for name, _ in each.named_children()]
    assert tuple(names) == _torch.WRAPPED_MODULE_NAMES[:2]
    assert (
        torch.distributed.fsdp.fully_sharded_data_parallel.FSDP_WRAPPED_MODULE in _torch.WRAPPED_MODULE_NAMES
    )
    assert (_torch.is_compiled(compiled), _torch.is_compiled(layer)) == (True, False)
    with _torch.eagerly():
        assert checkpoint(compiled, x, use_reentrant=True).grad_fn.name() == layer(x).grad_fn.name()
    assert "Checkpoint" in checkpoint(layer, x, use_reentrant=True).grad_fn.name()


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x),
        lambda x: torch.randn_like(x) + torch.rand(4, 4) + torch.randint(9, (4,)) + torch.randperm(4),
        lambda x: torch.bernoulli(x / 2) + torch.poisson(x) + x.clone().normal_() + x.multinomial(1),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, dropout_p=0.5) + F.gumbel_softmax(x),
    ],
)
def test_random_operators_draw_from_the_given_generator_alone(draw):
    state, results = torch.get_rng_state(), []
    for seed in (0, 0, 1):
        with _torch.DrawsFrom(torch.Generator().manual_seed(seed)):
            results.append(draw(torch.ones(4, 4)).tolist())
    assert results[0] == results[1] != results[2] and torch.equal(state, torch.get_rng_state())


def test_an_operator_that_takes_no_generator_is_refused():
    with _torch.DrawsFrom(torch.Generator()), pytest.raises(NotImplementedError, match="no generator"):
        torch.native_dropout(torch.ones(4), 0.5, True)


def test_unobserved_work_is_hidden_from_both_kinds_of_mode():
    with Calls() as calls, Writes() as writes, _torch.unobserved():
        torch.zeros(2).add_(1)
    assert calls.names == writes.written == []


def test_a_wrapper_tensor_has_a_geometry_and_no_memory():
    class Hollow(_torch.WrapperTensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(_torch.schema(func).name == "aten::neg")

    tensor = Hollow.with_geometry((2**20, 2**20), (2**20, 1), 0, dtype=torch.half, device=torch.device("cpu"))
    assert (tensor.nbytes, bool(-tensor)) == (2**41, True)


def test_custom_operators_are_listed_by_name():
    operator = torch.library.custom_op(
        "skipscope_tests::listed", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    assert _torch.custom_op_name(operator) == "listed"
    assert {"listed", "relu"} <= _torch.dispatched_operators()


def test_bfloat16_is_fast_where_linux_lists_its_instructions():
    if not (info := Path("/proc/cpuinfo")).exists():
        pytest.skip("reads the CPU's flags as Linux gives them")
    assert _torch.cpu_has_bfloat16() == ("avx512_bf16" in info.read_text())


def test_trees():
    tree = {"a": (torch.ones(()), 2)}
    assert _torch.tree_leaves(_torch.tree_map_only(torch.Tensor, float, tree)) == [1.0, 2]
    assert _torch.tree_map(bool, tree) == {"a": (True, True)}


@pytest.mark.parametrize("as_default", [False, True])
def test_a_function_mode_can_outlive_the_block_of_a_device(as_default, monkeypatch):
    # In torch 2.6, `get_default_device` fails once the default has been set to None.
    monkeypatch.setattr(torch, "_GLOBAL_DEVICE_CONTEXT", threading.local())
    mode = Calls()
    torch.set_default_device("meta" if as_default else None)
    with nullcontext() if as_default else torch.device("meta"):
        _torch.set_function_mode(mode, active=True)
    torch.set_default_device(None)
    device = torch.ones(1).device
    _torch.set_function_mode(mode, active=False)
    torch.zeros(1)
    assert device.type == "cpu" and "ones" in mode.names and "zeros" not in mode.names


def test_the_compiler_starts_no_graph_in_a_function_that_it_is_to_skip():
    def doubled(tensor):
        return 2 * tensor

    graphs = []
    _torch.skip_compiling(doubled)
    assert torch.compile(doubled, backend=lambda graph, _: graphs.append(graph) or graph)(torch.ones(1)) == 2
    assert not graphs


def test_clipping_by_the_norm_calls_the_function_that_is_named(monkeypatch):
    calls, weight = [], torch.ones(4, requires_grad=True)
    weight.grad = torch.ones(4)
    monkeypatch.setattr(*_torch.norm_clipping(), lambda *given: calls.append(given[1:3]))
    nn.utils.clip_grad_norm_([weight], 0.5)
    assert calls == [(0.5, 2)]


def test_a_scheduler_has_its_last_rates_and_its_formula():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scheduler.last_epoch = 2
    assert (_torch.last_rates(scheduler), _torch.closed_form_rates(scheduler)) == ([1.0], [0.25])


def test_a_transform_is_seen():
    seen = []
    torch.vmap(lambda each: seen.append(_torch.is_transformed()) or each)(torch.ones(2))
    assert seen == [True] and not _torch.is_transformed()


def test_a_worker_makes_its_batches_in_the_function_that_is_wrapped():
    with wrapped(*_torch.batch_fetching(), lambda _: lambda *_: "seen"):
        assert list(torch.utils.data.DataLoader([0])) == ["seen"]


def test_a_process_group_shows_its_store_its_collectives_and_whether_a_wrapper_has_averaged(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapper = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
        for model, is_wrapper in (wrapper.module, False), (wrapper, True):
            before = _torch.collectives_so_far()
            for _ in range(3):
                model(torch.ones(1, 2)).backward()
            assert _torch.has_averaged(wrapper) == (_torch.collectives_so_far() > before) == is_wrapper
        assert not _torch.default_store().check(["absent"])
    finally:
        torch.distributed.destroy_process_group()


def test_a_transforms_loss_can_be_copied_out_from_inside_it():
    def loss(x):
        result = x.sum()
        with _torch.outside_transforms():
            copied.copy_(_torch.untransformed(result).detach())
        return result

    copied = torch.zeros(2)
    torch.func.vmap(torch.func.grad(loss))(torch.ones(2, 3))
    assert copied.tolist() == [3, 3]
