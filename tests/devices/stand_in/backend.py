"""The device's module, `torch.sim`, and its random generators."""

from contextlib import contextmanager

import torch
from torch.utils import backend_registration

from tests.devices.stand_in import stream

GENERATOR = torch.Generator().manual_seed(1234)


class Backend(backend_registration._DummyBackendModule):
    recurrent_generator = None
    """cuDNN's dropout has a state of its own, which is dropped whenever the device's generator is set."""

    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed)
        self.recurrent_generator = None

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        stream.count("set_rng_states")
        GENERATOR.set_state(state)
        self.recurrent_generator = None

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_current_stream_capturing(self):
        return stream.is_capturing()

    def synchronize(self, device=None):
        stream.read("synchronize")


BACKEND = Backend()
backend_registration._setup_privateuseone_for_python_backend("sim", BACKEND)
torch.accelerator.device_count = lambda: 1
torch.accelerator.synchronize = BACKEND.synchronize
CPU, DEVICE = torch.device("cpu"), torch.device("sim", 0)


@contextmanager
def drawing_from(generator):
    """The CPU's kernels draw from `generator`, and leave the CPU's own as it was."""
    saved = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)
