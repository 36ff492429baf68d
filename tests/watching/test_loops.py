"""Sound loops of many kinds are left as they are, and broken ones have their fault named."""

import copy
import gc
import logging
import math
import pickle
import random
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.optim import optimizer as optimizer_module

import skipscope
from benchmarks.instability import onset
from benchmarks.pairs import cases
from benchmarks.pairs.networks import mlp
from benchmarks.pairs.registry import trains
from skipscope.capture import Batch
from skipscope.measurement.sampler import Sampler
from skipscope.watching.divergence import Divergence
from skipscope.watching.history import History

STEPS = 70


def network(outputs=4):
    layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, outputs)
    return nn.Sequential(*layers)


def batch(size=32):
    inputs = torch.randn(size, 8)
    return inputs, inputs[:, :4].argmax(1)


def loss_of(model, size=32):
    inputs, labels = batch(size)
    return F.cross_entropy(model(inputs), labels)


def usual(model, optimizer, step):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()


def accumulating(model, optimizer, step):
    for _ in range(6):
        (loss_of(model, random.choice([8, 12])) / 6).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad(set_to_none=False)


def validating(model, optimizer, step):
    usual(model.train(), optimizer, step)
    if step % 10 == 9:
        with torch.no_grad() if step > 30 else nullcontext():
            loss_of(model.eval())


def with_closure(model, optimizer, step):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        return loss

    optimizer.step(closure)


def sharpness_aware(model, optimizer, step):
    inputs, labels = batch()
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def with_own_targets(model, optimizer, step):
    inputs, labels = batch()
    with torch.no_grad():
        targets = model(inputs + 0.1 * torch.randn_like(inputs))
    logits = model(inputs)
    loss = F.cross_entropy(logits, labels) + 0.01 * F.mse_loss(logits, targets)
    loss += 1e-5 * sum(each.square().sum() for each in model.parameters())
    optimizer.zero_grad()
    torch.autograd.backward([loss])
    optimizer.step()


def in_bfloat16(model, optimizer, step):
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def with_default_device(model, optimizer, step):
    inputs, labels = batch()
    with torch.device("cpu"):
        logits = model(inputs)
    F.cross_entropy(logits, labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def repeated(one_step, steps=STEPS):
    def train():
        model = network()
        optimizer = optim.Adam(model.parameters(), 0.02)
        for step in range(steps):
            one_step(model, optimizer, step)
        return model

    train.__name__ = one_step.__name__
    return train


def with_scaler():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=10)
    optimizer = optim.Adam(model.parameters(), 0.02)
    for _ in range(STEPS):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() < 2**20
    return model


def with_two_optimisers_and_a_warm_up():
    model = network()
    optimizers = optim.SGD(model[:2].parameters(), 0.3), optim.Adam(model[2:].parameters(), 0.03)
    schedulers = [lr_scheduler.LambdaLR(each, lambda step: (step / STEPS) ** 3) for each in optimizers]
    for _ in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        for each in (*optimizers, *schedulers):
            each.step()
    return model


def gan(clears=True):
    generator, critic = network(2), nn.Sequential(nn.Linear(2, 32), nn.LeakyReLU(), nn.Linear(32, 1))
    of_generator, of_critic = (optim.Adam(each.parameters(), 2e-3) for each in (generator, critic))
    for _ in range(STEPS):
        if clears:
            of_critic.zero_grad()
        F.softplus(-critic(torch.randn(32, 2) + 3)).mean().backward()
        fakes = generator(torch.randn(32, 8))
        F.softplus(critic(fakes.detach())).mean().backward()
        of_critic.step()
        of_generator.zero_grad()
        F.softplus(-critic(fakes)).mean().backward()
        of_generator.step()
    return nn.ModuleList([generator, critic])


def line_search():
    model, (inputs, labels) = network().eval()[::2], batch(256)
    optimizer = optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(inputs), labels)).backward()
        return loss

    for _ in range(14):
        optimizer.step(closure)
    return model


def compiled():
    graphs, model = [], network()
    model[3].forward = lambda x: (torch._dynamo.graph_break(), x)[1]
    torch.compiler.reset()
    fast = torch.compile(model, backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
    optimizer = optim.Adam(model.parameters(), 0.02)
    for step in range(STEPS):
        usual(fast, optimizer, step)
    model.register_buffer("graph_sizes", torch.tensor(graphs))
    return model


def seeded(train):
    random.seed(0)
    torch.manual_seed(0)
    return train().state_dict(), torch.rand(3), random.random()


def hooks():
    hooked = optimizer_module._global_optimizer_pre_hooks, optimizer_module._global_optimizer_post_hooks
    replaced = nn.Module.__call__, torch.Tensor.backward, torch.autograd.backward, torch.amp.GradScaler.scale
    return *replaced, *map(dict, hooked), torch._C._len_torch_function_stack()


def watched(train, **options):
    with skipscope.watch(**options) as run:
        train()
    return run


def codes(run):
    return [each.code for each in run.findings]


STEPS_OF_SOUND_LOOPS = [
    usual,
    accumulating,
    validating,
    with_closure,
    sharpness_aware,
    with_own_targets,
    in_bfloat16,
    with_default_device,
]
SOUND = [
    *map(repeated, STEPS_OF_SOUND_LOOPS),
    with_scaler,
    with_two_optimisers_and_a_warm_up,
    gan,
    line_search,
    compiled,
]


@pytest.mark.parametrize("train", SOUND, ids=lambda train: train.__name__)
def test_a_sound_loop_is_healthy_and_computes_what_it_would_unwatched(train, capsys, caplog):
    before, alone = hooks(), seeded(train)
    with skipscope.watch(every=20) as run:
        result = seeded(train)
    torch.testing.assert_close(result, alone, rtol=0, atol=0)
    assert (run.verdict, run.findings) == ("healthy", ())
    assert {"the loss", "the optimiser"} <= set(run.report.checked)
    assert len(run.report.models) == (2 if train is gan else 1) and run.report.models[-1].samples
    assert hooks() == before and capsys.readouterr() == ("", "")
    assert "skipscope.watch" not in [each.name for each in caplog.records]


def never_cleared(model, optimizer, step):
    loss_of(model).backward()
    optimizer.step()


def cleared_every_tenth_step(model, optimizer, step):
    never_cleared(model, optimizer, step)
    if step % 10 == 1:
        optimizer.zero_grad()


def cleared_too_early(model, optimizer, step):
    loss_of(model).backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()


def cleared_while_accumulating(model, optimizer, step):
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(model).backward()
    optimizer.step()


def without_step(model, optimizer, step):
    optimizer.zero_grad()
    loss_of(model).backward()


def without_backward(model, optimizer, step):
    loss_of(model)
    optimizer.step()


def with_new_tensor_as_loss(model, optimizer, step):
    torch.tensor(loss_of(model).item(), requires_grad=True).backward()
    optimizer.step()


def left_in_eval_mode(model, optimizer, step):
    usual(model, optimizer, step)
    if step == 49:
        model.eval()


def validating_in_train_mode(model, optimizer, step):
    usual(model, optimizer, step)
    if step == 49:
        with torch.no_grad():
            loss_of(model)


def decaying_at_each_step(model, optimizer, step):
    usual(model, optimizer, step)
    optimizer.param_groups[0]["lr"] *= 0.5


@pytest.mark.parametrize(
    "train, code, step",
    [
        (repeated(never_cleared), "stale_gradients", 3),
        (repeated(cleared_every_tenth_step), "stale_gradients", 4),
        (lambda: gan(clears=False), "stale_gradients", 3),
        (repeated(cleared_too_early), "not_updated", 3),
        (repeated(cleared_while_accumulating), "not_updated", 1),
        (repeated(without_step), "not_updated", 0),
        (repeated(without_backward), "not_updated", 2),
        (repeated(with_new_tensor_as_loss), "stuck", 2),
        (repeated(left_in_eval_mode), "eval_mismatch", 52),
        (repeated(validating_in_train_mode), "eval_mismatch", 49),
        (repeated(decaying_at_each_step), "lr_too_low", 19),
    ],
)
def test_a_mistake_in_the_loop_is_named_once_with_its_step(train, code, step, caplog):
    run = watched(train)
    assert [(each.code, each.step) for each in run.findings] == [(code, step)] and run.verdict != "healthy"
    assert [(each.name, each.levelno) for each in caplog.records] == [("skipscope.watch", logging.WARNING)]


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("name", cases("reported"))
def test_a_reported_failure_is_named_from_its_training_alone(name):
    case = cases("reported")[name]
    broken, fixed = case(False), case(True)
    assert set(codes(watched(lambda: trains(broken), steps=60))[:2]) & set(case.codes)
    assert watched(lambda: trains(fixed), steps=60).findings == ()


@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize(
    "fault, code, words",
    [
        ("inputs", "bad_data", "the batch of step 55, example 7"),
        ("targets", "bad_data", "the batch of step 55, example 7"),
        ("logarithm", "overflow", "log in the loss"),
    ],
)
def test_a_nan_is_traced_to_its_batch_and_its_operation(fault, code, words, stops):
    model = network(1)
    optimizer = optim.Adam(model.parameters(), 0.02)
    with skipscope.watch() as run:
        for step in range(STEPS):
            inputs = torch.randn(32, 8)
            targets = inputs.mean(1, keepdim=True)
            if step == 55:
                (inputs if fault == "inputs" else targets)[7] = -200 if fault == "logarithm" else math.nan
            loss = ((model(inputs) + 100).log() - (targets + 100).log()).square().mean() * 1e4
            if stops and not loss.isfinite():
                break
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert [(each.code, each.step) for each in run.findings] == [(code, 55)]
    assert words in run.findings[0].message and "step 55" in run.findings[0].message


@pytest.mark.parametrize("train", [repeated(usual, 10**6), repeated(without_step, 10**6)])
def test_steps_ends_the_block_even_if_no_optimiser_steps(train):
    before, run = hooks(), watched(train, steps=5)
    assert [each.steps for each in run.report.models] in ([5], []) and hooks() == before
    assert run.verdict == ("healthy" if run.report.models else "failing")


@pytest.mark.parametrize(
    "target",
    ["start.examine", "learner.Sampler", "loop.Learner.step", "tape.Tape._node", "outputs.WatchReport.save"],
)
def test_a_fault_of_the_watchers_own_is_told_once_and_the_training_goes_on(
    target, monkeypatch, caplog, tmp_path
):
    alone = seeded(repeated(usual))
    monkeypatch.setattr(f"skipscope.watching.{target}", lambda *args, **kwargs: 1 / 0)
    with skipscope.watch(out=tmp_path, every=5) as run:
        torch.testing.assert_close(seeded(repeated(usual)), alone, rtol=0, atol=0)
    (record,) = caplog.records
    assert "ZeroDivisionError" in record.message and "ZeroDivisionError" in run.report.unchecked[0]
    assert run.verdict == ("healthy" if "Sampler" in target or "save" in target else None)


def test_the_users_error_passes_through_and_nothing_stays_hooked():
    before = hooks()
    with pytest.raises(RuntimeError, match="shapes"), skipscope.watch() as run:
        model = repeated(usual)()
        model(torch.randn(4, 9))
    assert hooks() == before and run.verdict == "healthy"


def test_a_model_carries_nothing_of_the_watch_and_is_freed_when_the_loop_drops_it():
    with skipscope.watch() as run:
        model = repeated(usual)()
        assert b"skipscope" not in pickle.dumps(copy.deepcopy(model))
        first = weakref.ref(model)
        model = repeated(usual)()
        gc.collect()
        assert first() is None
    assert run.verdict == "healthy" and [each.steps for each in run.report.models] == [STEPS, STEPS]


def test_the_users_hooks_and_output_see_nothing_of_the_remedies(capsys):
    model, steps = network(), []
    model[0].register_forward_hook(lambda *_: print("forward"))
    optimizer = optim.SGD(model.parameters(), 1e-7)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    run = watched(lambda: [usual(model, optimizer, step) for step in range(40)])
    assert codes(run) == ["lr_too_low"] and "trial" not in run.findings[0].message
    assert len(steps) == capsys.readouterr().out.count("forward") == 40


def test_a_diagnosis_inside_the_block_is_no_training():
    model, (inputs, labels) = network(), batch()
    with skipscope.watch() as run:
        skipscope.diagnose(
            model, inputs, labels=labels, optimizer=optim.Adam(model.parameters()), predict=False
        )
    assert run.verdict is None and "No training step" in run.report.unchecked[0]


def train_with_rates(rate, steps):
    model = mlp(8, 32, 32, 4)
    optimizer, losses = optim.SGD(model.parameters(), 0.0, 0.9), []
    with skipscope.watch() as run:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate(step)
            optimizer.zero_grad()
            (loss := loss_of(model, 128)).backward()
            optimizer.step()
            losses.append(loss.item())
    return run, losses


def test_a_rate_that_climbs_too_far_is_warned_of_before_the_loss_shows_it():
    run, losses = train_with_rates(lambda step: 0.05 + step / 400, 400)
    (finding,) = [each for each in run.findings if each.code == "diverging"]
    assert finding.step < onset(losses) and finding.layer in finding.message and run.verdict == "failing"


def test_a_run_that_recovers_keeps_only_a_note():
    run, _ = train_with_rates(lambda step: 1.0 if 100 <= step < 112 else 0.05, 400)
    (finding,) = run.findings
    assert (finding.code, run.verdict) == ("diverging", "healthy") and "recovered" in finding.message


@pytest.mark.parametrize(
    "quantity, first, last, words",
    [
        ("attention_logit", 5, 2000, "attention logit"),
        ("dead", 0.3, 1, "dead units"),
        ("angle", 1, 1e-3, "indistinguishable"),
    ],
)
def test_a_layer_that_goes_wrong_is_named_though_the_loss_is_calm(quantity, first, last, words):
    def warning(values):
        divergence = Divergence()
        for step, value in zip((0, 100), values, strict=True):
            finding = divergence.after_samples(
                [skipscope.Sample(step=step, layer="a.3", **{quantity: value})]
            )
        return finding

    assert words in warning((first, last)).message and warning((first, last)).layer == "a.3"
    assert warning((first, first)) is warning((last, last)) is None


def test_a_slow_start_is_withdrawn_once_the_run_learns(caplog):
    def late(model, optimizer, step):
        optimizer.param_groups[0]["lr"] = 1e-7 if step < 40 else 0.02
        usual(model, optimizer, step)

    assert watched(repeated(late, 150)).verdict == "healthy"
    assert ["withdrawn" in each.message for each in caplog.records] == [False, True]


@pytest.mark.parametrize("options", [{"steps": 0}, {"every": 2.5}, {"steps": True}, {"callback": "wandb"}])
def test_bad_options_are_refused(options):
    with pytest.raises(skipscope.InputError, match=next(iter(options))):
        skipscope.watch(**options)


def test_the_page_the_json_tensorboard_and_the_callback_tell_the_same(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model, logged = nn.Sequential(), []
    model.add_module("<b>", network())
    optimizer = optim.Adam(model.parameters(), 0.02)
    run = watched(
        lambda: [never_cleared(model, optimizer, step) for step in range(45)],
        out=tmp_path,
        every=20,
        callback=logged.append,
    )
    assert skipscope.load_report(tmp_path / "watch.json") == run.report
    page = (tmp_path / "watch.html").read_text()
    assert "&lt;b&gt;.2" in page and "<b>.2" not in page and "refresh" not in page
    angles = [math.degrees(each.angle) for each in run.report.models[0].samples if each.layer == "<b>.2"]
    log = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("skipscope/angle/<b>.2")
    assert {each.step for each in log} >= {0, 20, 40} and [each.value for each in log] == pytest.approx(
        angles
    )
    assert [each["skipscope/angle/<b>.2"] for each in logged if "skipscope/step" in each] == angles
    assert "stale_gradients" in logged[1]["skipscope/finding"] and len(run.report.plot().axes) == 9


def test_a_million_steps_take_a_bounded_history():
    history = History()
    for step in range(10**6):
        history.add_loss(1e6 if step == 777_777 else 1.0)
        if step % 50 == 0:
            history.add_samples([skipscope.Sample(step=step, layer="", rms=1.0)])
    assert len(history.losses) <= 600 and 50 < len(history.samples) <= 101
    ((first, _, highest),) = [each for each in history.losses if each[1] > 1]
    assert first <= 777_777 < first + history.losses[1][0] and highest == 1e6
    assert (history.samples[0].step, history.samples[-1].step) == (0, 999_950)


@pytest.mark.parametrize("fused", [True, False])
def test_the_largest_attention_logit_is_that_of_the_scores(fused):
    attention, inputs = nn.MultiheadAttention(16, 2, batch_first=True), 3 * torch.randn(8, 5, 16)
    model = nn.Module()
    model.attention, model.forward = attention, lambda x: attention(x, x, x, need_weights=not fused)[0]
    projected = F.linear(inputs, attention.in_proj_weight, attention.in_proj_bias)
    queries, keys, _ = projected.view(8, 5, 3, 2, 8).unbind(2)
    expected = torch.einsum("bqhd,bkhd->bhqk", queries, keys).max().item() / 8**0.5
    samples, _ = Sampler(model, Batch.of(inputs)).measure(0)
    assert [each.attention_logit for each in samples if each.attention_logit] == [
        pytest.approx(expected, 1e-5)
    ]
