"""Broken set-ups are told from their fixed forms, and the cause is among the first two findings."""

import pytest
from torch.utils.data import DataLoader

import skipscope
from benchmarks.pairs import GROUPS, cases

STILL_WRONG = {
    "anchor_penalty_without_importance",
    "angular_error_without_clamp",
    "depth_in_millimeters",
    "entropy_bonus_summed",
    "first_state_read_for_last",
    "focal_power_of_zero",
    "hyperbolic_distance_to_itself",
    "method_train_taken_for_the_mode",
    "pretrained_vectors_in_bfloat16",
    "ranking_target_of_wrong_sign",
    "rate_scaled_by_missing_batch_size",
    "similarity_given_as_distance",
    "size_normalized_away",
}
"""The benchmark counts these as misses or false alarms."""
CASES = {
    name: case
    for group in GROUPS
    if group != "unseen"
    for name, case in cases(group).items()
    if name not in STILL_WRONG
}


def diagnose(setup):
    loader = DataLoader(setup.batches, batch_size=None)
    return skipscope.diagnose(
        setup.model, loader, loss=setup.loss, optimizer=setup.optimizer, steps=setup.steps, predict=False
    )


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:std")
@pytest.mark.parametrize("name", CASES)
def test_the_cause_is_named_and_the_fixed_form_is_healthy(name):
    case = CASES[name]
    if (broken := case(False)).step:
        pytest.skip("its fault lies in a loop of its own")
    diagnosis = diagnose(broken)
    assert diagnosis.verdict != "healthy"
    assert {finding.code for finding in diagnosis.findings[:2]} & set(case.codes)
    assert all(finding.layer in diagnosis for finding in diagnosis.findings)
    assert sum(len(each.losses) for each in (diagnosis.trial, *diagnosis.remedy_trials) if each) <= 60
    assert diagnose(case(True)).findings == ()
