"""`lr="auto"`."""

import tomllib

import pytest
import torch

import skipscope

SMALL = {"epochs": 2, "batch_size": 32, "snapshots": 0, "tensorboard": False}


def test_the_run_records_the_rate_and_equals_a_run_that_is_given_it(tmp_path):
    options = {"options": {"width": 32}, "optimizer": "sgd", **SMALL}
    auto = skipscope.train("mlp-3", "digits", out=tmp_path, lr="Auto", **options)
    stored = tomllib.loads((tmp_path / "config.toml").read_text())
    assert f"chose a peak rate of {stored['lr']:g}" in " ".join(auto.notes) and stored["warmup"] > 0.15
    given = skipscope.train("mlp-3", "digits", lr=stored["lr"], warmup=stored["warmup"], **options)
    torch.testing.assert_close(auto.model.state_dict(), given.model.state_dict(), rtol=0, atol=0)
    assert auto.metrics["top1"] > 0.9

    longer = skipscope.train(
        "mlp-3", "digits", out=tmp_path, resume=True, lr="auto", **options | {"epochs": 3}
    )
    assert longer.manifest.recipe.lr == stored["lr"] and len(longer.history) == 3


def test_the_rate_is_found_for_the_repaired_weights_and_a_warm_up_is_kept():
    options = {"width": 32, "weight_var": 0.3}
    run = skipscope.train("mlp-30", "digits", options=options, lr="auto", repair=True, warmup=0.1, **SMALL)
    assert run.metrics["top1"] > 0.85 and run.manifest.recipe.warmup == 0.1
    assert sum(note.startswith("Repaired") for note in run.notes) == 1


def test_where_no_rate_learns_the_default_is_used_and_the_run_is_warned():
    with pytest.warns(UserWarning, match="failing before training"):
        run = skipscope.train(
            "mlp-30", "digits", options={"width": 32, "weight_var": 0.3}, lr="auto", **SMALL
        )
    assert "No learning rate was found" in " ".join(run.notes)


def test_another_word_is_refused():
    with pytest.raises(skipscope.InputError, match="lr cannot be 'best'"):
        skipscope.train("mlp-3", "digits", lr="best")
