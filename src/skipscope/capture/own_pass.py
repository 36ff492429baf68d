"""Runs a model once, on copies of its inputs, and records that pass."""

from collections.abc import Container, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from skipscope._utils import _torch
from skipscope._utils.global_state import on_callers_device, paused_gc, save_torch_rng
from skipscope.capture.axes import batch_is_first, reads_one_input, reads_sequence_first
from skipscope.capture.batch import TOO_FEW, Batch
from skipscope.capture.loss import Loss, call_loss
from skipscope.capture.modules import attributes, device_of, hooked, joined, members, unwrapped
from skipscope.capture.outputs import Returned, own_losses, per_input, scored_by, tensors_in
from skipscope.capture.recorder import Recorder, reads_number
from skipscope.capture.rows import leading_to, name_rows
from skipscope.capture.state.backup import back_up_now
from skipscope.capture.tracker import REPLAYS_ATTENTION, Observer, Tracker
from skipscope.errors import InputError, ModelError, SkipscopeError, is_out_of_memory
from skipscope.graph import Graph, ModuleCall, Node, Value, ops
from skipscope.graph.nodes import LOSS, substitute

SEQUENCE_FIRST = "The model reads its input sequence-first, so axis 1 was taken as the batch."
_WEIGHTED_LOSSES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss"}


@paused_gc()
def record(
    model: nn.Module,
    batch: Batch,
    *,
    observer: Observer | None = None,
    grad: bool = False,
    varied: bool = True,
    every_output: bool = False,
    loss: Loss | None = None,
    keep: Container[Hashable] = (),
) -> Graph:
    """Record one pass on copies of the inputs. Call it inside `preserved(model)`.

    With `grad`, every signal has a gradient, also in a frozen model. With `varied`, a batch of one input,
    or of identical inputs, is refused. With `every_output`, the observer sees more than each operation's
    first output. With `loss`, the record goes on through that function. The nodes whose keys are in `keep`
    keep a copy of their outputs, through which gradients can be taken.
    """
    model, notes = unwrapped(model), list[str]()
    rewind = save_torch_rng()
    while True:
        try:
            recorder = _OwnPass(model, batch, Tracker(batch.count, observer, every_output, keep), varied)
            graph = recorder.run(grad)
            if SEQUENCE_FIRST not in notes or not batch_is_first(graph, batch.labels):
                break
            batch = replace(batch, axis=0)
            notes.remove(SEQUENCE_FIRST)
        except _SequenceFirstError:
            batch = replace(batch, axis=1)
            notes.append(SEQUENCE_FIRST)
        except ModelError:
            types = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
            if len(types) != 1 or (cast := batch.cast(*types)) is batch:
                raise
            batch = cast
            notes.append(f"The inputs were converted to {types.pop()}, the type of the model's weights.")
        rewind()
    if varied:
        batch.require_variety()
    batch.require_labels_fit()
    if loss:
        graph = recorder.continue_through(graph, grad, loss)
    elif grad:
        graph.through_loss = partial(recorder.continue_through, graph, grad)
    graph.notes = (*notes, *graph.notes)
    return graph


class _SequenceFirstError(Exception):
    """The axis taken for the batch reached a layer that reads it as the sequence."""


class _OwnPass(Recorder):
    def __init__(self, model: nn.Module, batch: Batch, tracker: Tracker, varied: bool) -> None:
        super().__init__(tracker)
        self.model, self.batch, self.varied = model, batch, varied
        self.members = {id(member.module): member for member in members(model)}
        self.device = device_of(model)
        self.sources: list[Value] = []
        self.result: Any = None
        self.axis_settled = batch.axis is not None
        self.last_layer: tuple[str, Tensor] | None = None  # with two or more slices, which have an angle

    def run(self, grad: bool) -> Graph:
        modules = [member.module for member in self.members.values() if member.path]
        self.tracker.runner = _OwnPass.run.__code__
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            self._enter_constants()
            args, kwargs = self._enter_inputs()
            try:
                with (
                    _torch.eagerly(),
                    on_callers_device(self.device),
                    hooked(modules, self.enter, self.leave),
                    self,
                ):
                    result = self.model(*args, **kwargs)
            except (SkipscopeError, _SequenceFirstError):
                raise
            except Exception as error:
                raise self._failure(error) from error
            if isinstance(self.model, torch.jit.ScriptModule):
                self._note_hidden_work(args, result)
            self.result = result
            return self._graph(result, grad)

    def continue_through(self, graph: Graph, grad: bool, loss: Loss) -> Graph:
        """A copy of the graph that goes on through a loss, which is recorded on what the model returned."""
        tracker, entered = self.tracker, []
        tracker.nodes, tracker.runner = list(tracker.nodes), _OwnPass.continue_through.__code__

        def enter(target: Tensor) -> Tensor:
            target = target.detach().to(self.device, copy=True)
            value = Value(tuple(target.shape), target.dtype, varies=True, tensor=target.clone())
            value.batch = self.batch.axis_in(target)
            entered.append(tracker.bind(target, value))
            return target

        tracker.call, self.axis_settled, self.varied = ModuleCall(LOSS), True, False
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            targets = _torch.tree_map_only(Tensor, enter, self.batch.targets)
            with _torch.eagerly(), on_callers_device(self.device), self:
                total = call_loss(loss, self.result, targets)
            return replace(
                graph,
                loss_values=(tracker.value(total),),
                loss_names=(),
                losses=(total,) if grad else (),
                targets=tuple(entered),
                recorded=tracker.nodes,
                read_as_numbers=tuple(self.read_as_numbers),
                through_loss=None,
            )

    def _begin(self, func: Any, args: Any, kwargs: Any) -> Node | None:
        if node := super()._begin(func, args, kwargs):
            self._check_batch_axis(node)
        return node

    def _note_layer(self, module: str, result: Tensor) -> None:
        self.last_layer = module, result

    def _compute(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Run an operator so that its result has a gradient, even where nothing before it is trained."""
        if node.op in ops.TO_PYTHON:
            back_up_now(args[0])
        if node.op in ops.TO_PYTHON or reads_number(node):
            return node.func(args[0].detach(), *args[1:], **kwargs)
        if node.op in _WEIGHTED_LOSSES:  # their weights may have a gradient here that they lack in training
            args = (*args[:2], *_torch.tree_map_only(Tensor, Tensor.detach, args[2:]))
            kwargs = {
                key: each.detach() if "weight" in key and each is not None else each
                for key, each in kwargs.items()
            }
        operands = [value for value in node.inputs if value.varies]
        if not operands or not torch.is_grad_enabled() or any(value.weighted for value in operands):
            return node.func(*args, **kwargs)
        if node.op == "set_requires_grad" and operands[0].signal:
            return None
        if not any(value.parameters for value in node.inputs):
            # Training has no gradient here, so the model is free to overwrite what autograd saves.
            with torch.autograd.graph.saved_tensors_hooks(
                lambda saved: saved.detach().clone(), lambda saved: saved
            ):
                return node.func(*args, **kwargs)
        result = node.func(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_floating_point() and not result.requires_grad:
            return _differentiable(result)
        return result

    def _check_batch_axis(self, node: Node) -> None:
        if self.varied and reads_one_input(node):
            raise InputError(f"The inputs, of shape {self.sources[0].shape}, have no batch axis. {TOO_FEW}")
        if not self.axis_settled and (node.op in ops.SEQUENCES or REPLAYS_ATTENTION.get()):
            self.axis_settled = True
            if reads_sequence_first(node, self.sources[0]):
                raise _SequenceFirstError

    def _enter_constants(self) -> None:
        tracker = self.tracker
        for module, path, _ in self.members.values():
            for name, weight in _torch.tensor_tables(module)[0].items():
                if weight is not None and not tracker.knows(weight):
                    value = tracker.constant(weight)
                    value.parameter = joined(path, name)
                    value.parameters = frozenset([value.parameter])
        for module, _, _ in self.members.values():
            tables = _torch.tensor_tables(module)
            for table in tables:
                for name, tensor in table.items():
                    if tensor is not None and tensor.is_inference():  # which autograd cannot use
                        value = tracker.value(tensor) if tracker.knows(tensor) else tracker.constant(tensor)
                        table[name] = copy = tensor.detach().clone()
                        tracker.bind(copy, value)
            substitute(
                [tables[1], *attributes(module)],
                Tensor,
                lambda each: tracker.knows(each) or tracker.constant(each),
            )

    def _enter_inputs(self) -> tuple[Any, Any]:
        batch = self.batch.map(lambda tensor: tensor.detach().to(self.device, copy=True))
        for tensor in batch.tensors:
            value = Value(tuple(tensor.shape), tensor.dtype, varies=True, tensor=tensor.clone())
            value.signal = tensor.is_floating_point() and not batch.is_mask(tensor)
            value.batch = batch.axis_in(tensor)
            if value.signal and torch.is_grad_enabled():
                tensor.copy_(_differentiable(tensor))
            self.sources.append(self.tracker.bind(tensor, value))
        self.tracker.latest = self.sources[0]
        return batch.args, batch.kwargs

    def _graph(self, result: Any, grad: bool) -> Graph:
        returned = [Returned(name, each, self.tracker.value(each)) for name, each in tensors_in(result)]
        returned = [each for each in returned if each.value.signal]
        if not returned:
            raise ModelError(
                f"The model's result ({type(result).__name__}) holds no floating-point tensor that depends "
                "on the inputs. Return logits or features from forward()."
            )
        chosen = min(returned, key=lambda each: each.rank)
        if self.last_layer and (0 in chosen.value.shape or per_input(result, self.batch.count)):
            path, tensor = self.last_layer
            name = f"the result of the last layer, {path or 'the model itself'}"
            chosen = Returned(name, tensor, self.tracker.value(tensor))
        name, output = f"the input of {chosen.name}", scored_by(chosen.value)
        whole = bool(chosen.value.shape) or output.node is None
        if whole:
            name, output = chosen.name, self._as_row(chosen.tensor).outputs[0]
        nodes = leading_to(output, self.tracker.nodes)
        name_rows(nodes)
        graph = Graph(nodes, output, name, self.batch.count, self.sources, self.batch.axis or 0)
        graph.notes = _notes_on_hidden_code(nodes, self.tracker.unseen)
        graph.recorded, losses = self.tracker.nodes, own_losses(returned, chosen.value, self.read_as_numbers)
        graph.loss_values = tuple(each.value for each in losses)
        graph.returned = tuple(each.value for each in returned)
        graph.loss_names = tuple(each.name for each in losses)
        graph.read_as_numbers = tuple(self.read_as_numbers) if losses else ()
        if grad:
            graph.result, graph.output_tensor = result, chosen.tensor if whole else None
            graph.losses = tuple(each.tensor for each in losses)
        return graph

    def _failure(self, error: Exception) -> ModelError:
        place = f" in {self.tracker.call.path}" if self.tracker.call.path else ""
        given = ", ".join(f"{tuple(each.shape)} {each.dtype}" for each in self.batch.tensors[:4])
        advice = "Check that model(inputs) runs, and that the inputs have the shape and type it expects."
        if is_out_of_memory(error):
            return ModelError(f"Memory ran out{place} on inputs of {given}. Use fewer or smaller inputs.")
        if "same device" in str(error):
            advice = "Have the model make its tensors on the device of its inputs, or use the device cpu."
        elif any(type(each) is list and each and type(each[0]) is tuple for each in self.batch.args[:1]):
            advice = "If this is a list of batches, pass DataLoader(batches, batch_size=None)."
        elif isinstance(error, (TypeError, AttributeError)) and (
            len(self.batch.tensors) > 1 or self.batch.kwargs
        ):
            advice = (
                "A tuple is passed as positional arguments, a mapping as keywords and a list as one "
                "argument. Pass only what forward() takes, and any labels as labels=."
            )
        elif self.batch.count < 2:
            advice = (
                "Pass a batch of 8 to 64 different inputs, with the shape and type that the model expects."
            )
        cause = str(error).strip().rstrip(".")
        return ModelError(
            f"The model failed{place} on inputs of {given}: {type(error).__name__}: {cause}. {advice}"
        )


def _notes_on_hidden_code(nodes: list[Node], unseen: set[Node]) -> tuple[str, ...]:
    notes = []
    if unknown := [node.name for node in nodes if node in unseen and node.name]:
        notes.append(
            f"The origin of {unknown[0]} could not be recorded: it comes from TorchScript, NumPy or an "
            "extension. Whatever layers lie inside it have no rows."
        )
    if inner := [node.module for node in nodes if node.opaque and node.ends_leaf]:
        notes.append(
            f"Modules inside a custom autograd function, from {inner[0]} on, have no rows of their own."
        )
    return tuple(notes)


def _differentiable(tensor: Tensor) -> Tensor:
    """A copy that has a gradient and, not being a leaf, may be written to in place."""
    return tensor.detach().requires_grad_().clone()
