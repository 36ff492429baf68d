"""Several models in one loop, each with its own verdict."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import skipscope
from tests.watching.loops import batch, codes, loss_of, mlp, step, usual, watched


def verdicts(run):
    return {each.name: each.verdict for each in run.report.models}


@pytest.mark.parametrize("is_pasted", [False, True])
def test_a_model_that_is_never_stepped_fails_beside_one_that_is(is_pasted):
    def train():
        first, second = mlp(4), mlp(4)
        one = optim.Adam(first.parameters(), 0.02)
        other = optim.Adam((first if is_pasted else second).parameters(), 0.02)
        for _ in range(40):
            step(one, loss_of(first))
            other.zero_grad()
            F.cross_entropy(second(batch()[0]), batch()[1]).backward()
            if is_pasted:
                other.step()

    run = watched(train)
    assert (codes(run), verdicts(run)["second"]) == (["not_updated"], "failing")
    assert "second(batch" in run.findings[0].location.text


@pytest.mark.parametrize("is_fresh", [False, True])
def test_a_generator_that_is_never_stepped_fails(is_fresh):
    def train():
        maker, critic = mlp(8), mlp(1)
        judging = optim.Adam(critic.parameters(), 1e-3)
        for _ in range(14):
            made = maker(torch.randn(32, 8))
            step(judging, (F.softplus(critic(made.detach())) + F.softplus(-critic(batch()[0]))).mean())
            F.softplus(-critic(maker(torch.randn(32, 8)) if is_fresh else made)).mean().backward()

    run = watched(train)
    assert verdicts(run)["maker"] == "failing"
    assert "made)).mean().backward()" in run.findings[0].location.text


def test_a_teacher_that_wastes_its_gradients_and_a_copy_that_is_measured_need_no_step():
    def train():
        model, teacher = mlp(4), mlp(4)
        optimizer = optim.Adam(model.parameters(), 0.02)
        for _ in range(40):
            for _ in range(2):  # as under SAM
                optimizer.zero_grad()
                (loss_of(model) + 1e-3 * teacher(batch()[0]).square().mean()).backward()
            optimizer.step()
        final = copy.deepcopy(model)
        for _ in range(8):
            loss_of(final).backward()

    assert list(verdicts(watched(train))) == ["model"]


@pytest.mark.parametrize(("sign", "found"), [(-1, []), (1, ["loss_mismatch"])])
def test_an_actor_must_raise_the_values_of_its_critic(sign, found):
    def train():
        actor, critic = mlp(2), mlp(1, inputs=10)
        target = copy.deepcopy(critic)
        acting, judging = (optim.Adam(each.parameters(), 1e-3) for each in (actor, critic))
        for _ in range(14):
            states = batch()[0]
            with torch.no_grad():
                taken = torch.cat([states, actor(states)], 1)
                goal = states[:, :1] + 0.9 * target(taken.roll(1, 0))
            step(judging, F.mse_loss(critic(taken), goal))
            step(acting, sign * critic(torch.cat([states, actor(states)], 1)).mean())

    assert codes(watched(train)) == found


@pytest.mark.parametrize(("sign", "found"), [(1, []), (-1, ["loss_mismatch"])])
def test_the_sign_of_a_loss_may_be_given_to_its_backward_pass(sign, found):
    def train():
        maker, critic, one = mlp(8), mlp(1), torch.tensor(1.0)
        making, judging = (optim.RMSprop(each.parameters(), 1e-4) for each in (maker, critic))
        for _ in range(14):
            judging.zero_grad()
            critic(batch()[0]).mean().backward(one)
            critic(maker(torch.randn(32, 8)).detach()).mean().backward(-one)
            judging.step()
            making.zero_grad()
            critic(maker(torch.randn(32, 8))).mean().backward(sign * one)
            making.step()

    assert codes(watched(train)) == found


def test_a_network_that_learns_through_a_surrogate_is_no_generator():
    def train():
        inverse, surrogate = mlp(8), mlp(8)
        inverting, fitting = (optim.Adam(each.parameters(), 0.01) for each in (inverse, surrogate))
        for _ in range(14):
            inputs = batch()[0]
            step(fitting, F.mse_loss(surrogate(inputs), inputs.tanh()))
            step(inverting, F.mse_loss(surrogate(inverse(inputs.tanh())), inputs.tanh()))

    assert [each.objective for each in watched(train).report.models] == ["supervised"] * 2


def test_two_optimisers_of_one_loss_name_both_of_their_models():
    def train():
        encoder, decoder = mlp(16), mlp(8, inputs=16)
        optimizers = [optim.Adam(each.parameters(), 0.01) for each in (encoder, decoder)]
        for inputs in torch.randn(14, 32, 8):
            F.mse_loss(decoder(encoder(inputs)), inputs).backward()
            for each in optimizers:
                each.step()
                each.zero_grad()

    assert list(verdicts(watched(train))) == ["encoder and decoder"]


def test_a_discriminator_that_scores_whole_batches_is_no_agent():
    def train():
        maker, critic = mlp(1), mlp(1, inputs=32)
        making, judging = (optim.Adam(each.parameters(), 1e-3) for each in (maker, critic))
        for _ in range(20):
            made = maker(torch.randn(32, 8)).detach().T
            step(judging, (F.softplus(critic(made)) + F.softplus(-critic(torch.randn(1, 32)))).mean())
            step(making, F.softplus(-critic(maker(torch.randn(32, 8)).T)).mean())

    assert [each.objective for each in watched(train).report.models] == ["adversarial"] * 2


def test_a_temperature_has_a_loss_that_may_rise_and_is_a_number_in_that_of_another():
    def train():
        model, logarithm = mlp(4), torch.zeros((), requires_grad=True)
        optimizer, tuning = optim.Adam(model.parameters(), 0.02), optim.Adam([logarithm], 0.01)
        temperature = logarithm.exp()
        for number in range(240):
            step(optimizer, temperature * loss_of(model))
            step(tuning, logarithm * torch.tensor(0.5 if number < 100 else -0.5))
            temperature = logarithm.exp()

    run = watched(train)
    assert (run.verdict, codes(run), run.report.unchecked) == ("healthy", [], ())


def test_a_clients_loss_may_jump_when_it_is_given_the_shared_weights():
    def train():
        shared, clients = mlp(4), [mlp(4) for _ in range(2)]
        optimizers = [optim.Adam(each.parameters(), 0.02) for each in clients]
        for steps in (80, 25):
            for client, optimizer in zip(clients, optimizers, strict=True):
                client.load_state_dict(shared.state_dict())
                for _ in range(steps):
                    step(optimizer, loss_of(client))

    assert codes(watched(train)) == []


def test_models_may_be_built_and_moved_after_others_were_tried_without_a_backward_pass():
    def train():
        mlp(1)(mlp(8)(torch.randn(16, 8))).mean()
        maker, critic = mlp(8).to("cpu"), mlp(1).to("cpu")
        making, judging = (optim.Adam(each.parameters(), 1e-3) for each in (maker, critic))
        for _ in range(14):
            real = F.softplus(-critic(batch()[0]))
            step(judging, (real + F.softplus(critic(maker(torch.randn(32, 8))))).mean())
            step(making, F.softplus(-critic(maker(torch.randn(32, 8)))).mean())

    assert [each.objective for each in watched(train).report.models] == ["adversarial"] * 2


def test_single_states_whose_returns_are_numbers_are_known_by_their_baseline():
    def train():
        policy, value = mlp(4), mlp(1)
        acting, judging = (optim.Adam(each.parameters(), 1e-3) for each in (policy, value))
        for number, state in enumerate(torch.randn(40, 1, 8)):
            chance, baseline = policy(state).softmax(1)[0, number % 4], value(state).flatten()
            step(acting, -0.9 * (float(number) - baseline).detach() * chance.log())
            step(judging, (float(number) - baseline) ** 2)

    run = watched(train)
    assert [each.objective for each in run.report.models] == ["policy-gradient", "value-learning"]
    assert (run.verdict, codes(run)) == ("healthy", [])


def test_a_module_elsewhere_that_refuses_to_list_its_children_is_not_asked():
    class Unfinished(torch.nn.Module):
        def named_children(self):
            raise ValueError

    def train():
        _spare, encoder, head = Unfinished(), mlp(8), mlp(4)
        optimizer = optim.Adam([*encoder.parameters(), *head.parameters()], 0.02)
        for _ in range(40):
            step(optimizer, loss_of(lambda inputs: head(encoder(inputs))))

    assert watched(train).verdict == "healthy"


@pytest.mark.parametrize("is_scalar_first", [False, True])
def test_a_scalar_with_its_own_optimiser_has_its_own_name_and_verdict(is_scalar_first):
    with skipscope.watch() as run:
        actor, log_alpha = mlp(4), torch.zeros(1, requires_grad=True)
        optimizer = optim.Adam(actor.parameters(), 0.02)
        dual = optim.Adam([log_alpha], 0.01)
        for _ in range(45):
            inputs, labels = batch()
            loss = F.cross_entropy(actor(inputs), labels)
            pairs = [(optimizer, loss), (dual, (log_alpha.exp() * (loss.detach() - 3)).sum())]
            for each, own in pairs[:: -1 if is_scalar_first else 1]:
                each.zero_grad()
                own.backward()
                each.step()
    assert {each.name: each.verdict for each in run.report.models} == {
        "actor": "healthy",
        "log_alpha": "healthy",
    }
    assert run.verdict == "healthy", run


def test_models_that_pass_backward_before_either_steps_are_judged_apart():
    sound, slow = mlp(4), mlp(4)
    optimizers = optim.Adam(sound.parameters(), 0.02), optim.Adam(slow.parameters(), 1e-8)
    with skipscope.watch() as run:
        for _ in range(45):
            for loss in loss_of(sound), loss_of(slow):
                loss.backward()
            for each in optimizers:
                each.step()
                each.zero_grad()
    assert [(each.name, each.verdict) for each in run.report.models] == [
        ("sound", "healthy"),
        ("slow", "failing"),
    ]
    assert codes(run) == ["lr_too_low"]


def test_each_model_has_its_own_nan():
    models = [nn.Linear(8, 4) for _ in range(3)]
    optimizers = [optim.SGD(each.parameters(), 1.0) for each in models]
    with skipscope.watch() as run:
        for number in range(20):
            for model, optimizer, last in zip(models, optimizers, (20, 0, 15), strict=True):
                optimizer.zero_grad()
                (loss_of(model) * (1 if number < last else torch.nan)).backward()
                optimizer.step()
    assert [each.verdict for each in run.report.models] == ["healthy", "failing", "failing"], run


def test_a_stage_that_is_given_its_gradient_has_no_loss_and_is_healthy_with_the_last():
    body, head = mlp(4)[:2], mlp(4)[2:]
    optimizers = [optim.Adam(each.parameters(), 0.02) for each in (body, head)]
    with skipscope.watch() as run:
        for _ in range(45):
            inputs, labels = batch()
            sent = body(inputs)
            received = sent.detach().requires_grad_()
            F.cross_entropy(head(received), labels).backward()
            sent.backward(received.grad)
            for each in optimizers:
                each.step()
                each.zero_grad()
    found = {each.name: (each.verdict, bool(each.losses)) for each in run.report.models}
    assert found == {"body": ("healthy", False), "head": ("healthy", True)} and not run.findings, run


def test_any_number_of_models_is_judged_and_freed_and_the_report_stays_short(monkeypatch, caplog):
    monkeypatch.setattr("skipscope.watching.summary._DETAILED", 4)
    freed = []
    with skipscope.watch() as run:
        for fold in range(20):
            net = nn.Linear(8, 4)
            optimizer = optim.SGD(net.parameters(), 1.0)
            freed.append(weakref.ref(net.weight))
            for _ in range(12):
                optimizer.zero_grad() if fold < 15 else None
                loss_of(net).backward()
                optimizer.step()
        gc.collect()
        assert not any(each() is not None for each in freed[:-2]) and len(run._loop.runs) < 4
    models, text = run.report.models, run.report.summary(full=True)
    assert [each.verdict for each in models] == ["healthy"] * 15 + [
        "failing"
    ] * 5 and run.verdict == "failing"
    assert sum(bool(each.samples) for each in models) == 4 and len(caplog.records) == 3
    assert (
        "net #16, net #17, net #18 and 2 more, 12 steps each" in text and text.count("stale_gradients") == 1
    )
    assert run.report.to_html().count("<section") == 6


@pytest.mark.parametrize("is_averaged", [True, False])
def test_short_runs_have_learned_if_later_copies_start_from_them(is_averaged):
    torch.manual_seed(0)
    shared = mlp(4)
    with skipscope.watch() as run:
        for rate in (0.003, 0.003, 0.5, 0.5):
            net = copy.deepcopy(shared)
            optimizer = optim.SGD(net.parameters(), rate)
            for number in range(30):
                usual(net, optimizer, number)
            if is_averaged:
                shared.load_state_dict(net.state_dict())
    assert [each.verdict == "healthy" for each in run.report.models] == [is_averaged] * 2 + [True] * 2


def test_a_client_that_learns_nothing_is_not_credited_with_the_progress_of_the_others():
    def train():
        clients = [mlp(4) for _ in range(5)]
        optimizers = [optim.Adam(each.parameters(), 0.02) for each in clients]
        for _ in range(2):
            for client, optimizer in zip(clients, optimizers, strict=True):
                for inputs, labels in (batch() for _ in range(40)):
                    step(optimizer, F.cross_entropy(client(inputs), labels.roll(int(client is clients[0]))))

    assert [each.verdict == "healthy" for each in watched(train).report.models] == [False] + [True] * 4


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda context, inputs: torch.from_numpy(inputs.detach().numpy().copy()))
    backward = staticmethod(lambda context, gradient: gradient)


@pytest.mark.parametrize("is_part", [True, False])
def test_only_a_second_loss_of_a_called_model_is_auxiliary(is_part):
    def train():
        model, other = mlp(4), mlp(4)
        (model if is_part else other).levels = levels = nn.Parameter(torch.ones(9))
        first = optim.Adam([each for each in model.parameters() if each is not levels], 0.02)
        second = optim.Adam([levels], 0.001)
        for _ in range(45):
            step(first, loss_of(model))
            step(second, Opaque.apply(levels).square().sum())

    assert [each.is_auxiliary for each in watched(train).report.models] == [False, is_part]
