"""How close `predict` comes, and what it costs: `python -m benchmarks.prediction [--only PART ...]`.

Needs SKIPSCOPE_DATA. The parts are cost, architectures, families and band.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch

from benchmarks.cases import SICK
from benchmarks.measure import cost
from benchmarks.output import print_table
from benchmarks.trial import mnist
from skipscope import create_model, diagnose, measure, predict
from skipscope.measurement import mean_angle

DIAGNOSED = ("VGG-19", "MobileNetV3", "SqueezeNet")


def seeded(build, seed):
    torch.manual_seed(seed)
    return build()


def numbers(profile):
    return np.array([(row.angle, row.rms, row.grad_rms) for row in profile.layers])


def sample(build, inputs, seeds):
    return np.array([numbers(measure(seeded(build, seed), inputs, seed=seed)) for seed in range(seeds)])


def against(profile, sampled):
    """Each row's error in degrees, and the factors by which its two scales are off."""
    predicted = numbers(profile)
    errors = np.degrees(abs(predicted[:, 0] - sampled[:, :, 0].mean(0)))
    logs = np.log((predicted[:, 1:] + 1e-300) / (np.sqrt((sampled[:, :, 1:] ** 2).mean(0)) + 1e-300))
    return errors, np.exp(abs(logs))


def architectures():
    from torchvision import models

    from benchmarks.architectures import LANGUAGE, VISION, photos, text

    vision = VISION | {
        "SqueezeNet": models.squeezenet1_1,
        "GoogLeNet": partial(models.googlenet, aux_logits=False, init_weights=True),
    }
    for builders, inputs in ((vision, photos(8, 224)), (LANGUAGE, text(8, 64))):
        for name, build in builders.items():
            profile, sampled = predict(seeded(build, 0), inputs), sample(build, inputs, 5)
            errors, factors = against(profile, sampled)
            marked = sum(row.source == "unreliable" for row in profile.layers)
            fallbacks = sum(row.source in ("measured", "resumed") for row in profile.layers)
            scale, gradient = factors.mean(0)
            yield (
                name,
                f"{errors.mean():.2f}° ({errors.max():.1f}°), ×{scale:.2f}, ×{gradient:.2f}"
                + (f", with {fallbacks} rows measured" if fallbacks else "")
                + (f", with {marked} of {len(errors)} rows marked as unreliable" if marked else ""),
            )
            if name in DIAGNOSED:
                errors, _ = against(diagnose(seeded(build, 0), inputs).predicted, sampled)
                yield f"{name}, in a diagnosis", f"{errors.mean():.2f}° ({errors.max():.1f}°)"


def families():
    inputs = mnist("t10k")[0][:32]
    for family in ("mlp", "highway", "residual", "residual-bn"):
        build = partial(create_model, f"{family}-100", width=1024)
        profile = predict(seeded(build, 0), inputs)
        errors, _ = against(profile, sample(build, inputs, 10))
        ends = {row.block: error for row, error in zip(profile.layers, errors, strict=True) if row.block}
        yield f"{family}-100, width 1,024", f"worst of {len(ends)} blocks {max(ends.values()):.2f}°"


def band():
    inputs = mnist("t10k")[0][:32].double()
    for width in (32, 128, 512):
        build = partial(create_model, "mlp-200", width=width, num_classes=None)
        last = predict(seeded(build, 0).double(), inputs).layers[-1]
        angles = np.array([mean_angle(seeded(build, seed).double()(inputs).detach()) for seed in range(100)])
        held = np.mean((last.angle_low <= angles) & (angles <= last.angle_high))
        yield f"mlp-200, width {width}", f"the 90% band holds {held:.0%} of 100 seeds"


def ten_billion():
    from transformers import AutoModelForCausalLM, LlamaConfig

    factory = partial(AutoModelForCausalLM.from_config, LlamaConfig(num_hidden_layers=48))
    return partial(predict, factory, torch.randint(30_000, (8, 128)))


def seventy_billion():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 128_256, "hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}
    config = LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8)
    return partial(diagnose, partial(LlamaForCausalLM, config), torch.randint(30_000, (8, 128)))


def dense(analyse):
    def factory(depth):
        return create_model(f"mlp-{depth}", width=1024)

    inputs = mnist("t10k")[0][:32]
    analyse(partial(factory, 2), inputs)
    return partial(analyse, partial(factory, 1000), inputs)


def build_and_measure(factory, inputs):
    measure(factory(), inputs)


def post_norm():
    return partial(diagnose, SICK["post_norm_32_he"](), mnist("t10k")[0][:64])


def alone(prepare):
    """The seconds and GiB that some work takes in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        seconds, _, peak = pool.submit(cost, prepare).result()
    return seconds, peak


def costs():
    yield "Llama, 10.0 billion weights", "predicted in {:.0f} s and {:.2f} GiB".format(*alone(ten_billion))
    (fast, _), (slow, _) = (alone(partial(dense, analyse)) for analyse in (predict, build_and_measure))
    yield (
        "mlp-1000, width 1,024",
        f"predicted in {fast:.1f} s, built and measured in {slow:.1f} s: {slow / fast:.1f}×",
    )
    yield "Llama, 70 billion weights", "diagnosed in {:.0f} s and {:.2f} GiB".format(*alone(seventy_billion))
    yield "Post-norm transformer, 32 blocks", "diagnosed in {:.1f} s and {:.2f} GiB".format(*alone(post_norm))


PARTS = {"cost": costs, "architectures": architectures, "families": families, "band": band}
"""The costs come first, since a child process inherits its parent's peak memory."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    print_table(["Network", "Result"], (row for part in parser.parse_args().only for row in PARTS[part]()))


if __name__ == "__main__":
    main()
