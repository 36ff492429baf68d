"""Samples a few layers of a watched model: in the user's own pass or, if that is compiled, in its graph."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from skipscope._utils.global_state import isolated
from skipscope.graph import Graph, Node, Value, ops
from skipscope.graph.layers import dropout, norm
from skipscope.measurement.sampler import SampledRows
from skipscope.replay.device_buffer import DeviceBuffer
from skipscope.replay.device_pass import DevicePass
from skipscope.replay.layer_probe import LayerProbe
from skipscope.replay.pass_recorder import PassRecorder
from skipscope.replay.recording import Parts
from skipscope.results.records import Sample

_LAYERS, _EXAMPLES = 8, 16
"""A sample takes so many rows of each kind. That of a compiled model takes at most so many examples."""


class SampledPass(NamedTuple):
    layers: list[Sample]
    loss_weights: dict[Hashable, float]
    loss_terms: dict[str, float]


class LayerSamples:
    """The first sample is what was measured in the first pass."""

    def __init__(
        self,
        parts: Parts,
        recorder: PassRecorder,
        buffer: DeviceBuffer,
        weights: Callable[[], Mapping[Value, Tensor]],
    ) -> None:
        """`weights` gives the user's own, which a compiled model's graph is run with."""
        graph, _ = parts.graph()
        self.layers_with_modes = _layers_with_modes(graph)
        """Those that act otherwise in train mode than in eval mode."""
        self.probe: LayerProbe | None = recorder.first_rows
        """That of the present step, if it is one that is sampled."""
        self._rows, self._buffer, self._weights = SampledRows(graph, _LAYERS), buffer, weights
        self._shown = recorder.samples
        is_compiled = any(call.is_compiled for call in parts.model.calls)
        self._compiled = DevicePass.of(parts, weights(), _EXAMPLES) if is_compiled else None
        self._prepared: dict[Value, Tensor] | None = None

    def begin(self) -> None:
        """Have the coming step sampled."""
        self.probe = LayerProbe(self._buffer, self._rows.described, self._rows.attention)
        if self._compiled is None:
            self._shown.append(self.probe)

    def after_backward(self) -> None:
        """One pass is enough, of those that a step accumulates."""
        if (probe := self.probe) and probe in self._shown and any(key in probe for key in self._rows.names):
            self._shown.remove(probe)

    def end(self) -> Callable[[int], SampledPass]:
        """Call the result with the step's number, once the buffer has been fetched."""
        probe, self.probe = self.probe, None
        assert probe
        if probe in self._shown:
            self._shown.remove(probe)
        if compiled := self._compiled:
            weights = self._weights()
            isolated(lambda: self._run(compiled, weights, probe), [compiled.device])
        keys = [key for key in self._rows.names if key in probe]
        return lambda step: SampledPass(
            [self._rows.sample(step, key, probe.fields(key), probe.logit(key)) for key in keys],
            probe.loss_weights,
            probe.terms.values(),
        )

    def _run(self, compiled: DevicePass, weights: Mapping[Value, Tensor], probe: LayerProbe) -> None:
        def observe(node: Node, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
            if node.outputs[0].signal and not ops.only_moves(node.op):
                probe.signal(node.outputs[0], outputs[0], compiled.count)
            probe.operation(node, args, kwargs, outputs[0])

        self._prepared = self._prepared or compiled.prepared(compiled.data())
        compiled.run(self._prepared, weights, observe)


def _layers_with_modes(graph: Graph) -> list[str]:
    def has_modes(node: Node) -> bool:
        layer, statistics = dropout(node), norm(node)
        return bool((layer and layer.rate) or (statistics and statistics.running_mean))

    return list(dict.fromkeys(each.name or each.module or each.op for each in graph.nodes if has_modes(each)))
