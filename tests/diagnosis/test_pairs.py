"""Broken set-ups are told from their fixed forms, and the cause is among the first two findings."""

import pytest
from torch.utils.data import DataLoader

import skipscope
from benchmarks.pairs import cases

STILL_WRONG = {"entropy_bonus_summed", "first_state_read_for_last"}
"""The benchmark counts these as misses."""
HARDEST = {
    "development": [
        "advantages_as_column",
        "answers_cut_off_by_truncation",
        "binary_labels_counted_from_one",
        "classes_on_last_axis",
        "dropout_without_rescaling",
        "entropy_of_forbidden_actions",
        "first_mask_keeps_center_pixel",
        "instance_norm_with_running_statistics",
        "keep_probability_as_drop_rate",
        "perceptual_loss_under_no_grad",
        "query_tiled_over_candidates",
        "tagger_runs_along_the_batch",
    ],
    "rare": [
        "audio_left_as_integers",
        "classes_numbered_within_each_batch",
        "divergence_from_reference_too_strong",
        "edges_without_graph_offsets",
        "forces_without_create_graph",
        "gathered_values_keep_their_axis",
        "labels_shifted_the_wrong_way",
        "landmarks_refined_in_bfloat16",
        "mixture_likelihood_minimized",
        "normalization_inside_augmentation",
        "poisson_rate_taken_for_logarithm",
        "residual_branches_at_full_scale",
        "student_detached_for_teacher",
        "tversky_loss_of_logits",
        "unfrozen_after_optimizer",
    ],
    "common": [
        "flattened_to_wrong_shape",
        "layer_decay_too_steep",
        "node_pooling_with_tiled_index",
        "running_statistics_cloned",
        "terms_summed_as_numbers",
        "threshold_in_place_of_clip",
        "word_dropout_ignores_mode",
    ],
    "varied": [
        "bellman_target_becomes_matrix",
        "class_token_attends_across_batch",
        "item_scores_in_bfloat16",
        "lstm_steps_through_examples",
    ],
    "everyday": [
        "attention_stack_without_shortcuts",
        "factorization_at_rate_for_bert",
        "inference_branch_scales_again",
        "loss_rewrapped_to_silence_error",
        "reentrant_checkpoint_of_first_block",
        "state_read_after_long_padding",
    ],
}
"""Each needs a part of a check that no other case does. The benchmark runs the rest of these groups."""
CASES = {
    name: case for name, case in (cases("reported") | cases("tuning")).items() if name not in STILL_WRONG
}
CASES |= {name: cases(group)[name] for group, names in HARDEST.items() for name in names}


def diagnose(setup):
    loader = DataLoader(setup.batches, batch_size=None)
    return skipscope.diagnose(
        setup.model, loader, loss=setup.loss, optimizer=setup.optimizer, steps=setup.steps, predict=False
    )


@pytest.mark.filterwarnings("ignore:Using a target size", "ignore:std", "ignore:None of the inputs")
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
