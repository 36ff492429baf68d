"""Broken set-ups are told from their fixed forms, and the cause is among the first two findings."""

import pytest
from torch.utils.data import DataLoader

import skipscope
from benchmarks.pairs import cases

STILL_WRONG = {
    "broken": {"first_state_read_for_last"},
    "fixed": {"item_scores_in_bfloat16", "log_probabilities_copied_to_new_tensor"},
}
"""The benchmark counts these as misses and as false alarms."""
HARDEST = [
    "advantages_as_column",
    "answers_cut_off_by_truncation",
    "attention_stack_without_shortcuts",
    "audio_left_as_integers",
    "bellman_target_becomes_matrix",
    "binary_labels_counted_from_one",
    "class_token_attends_across_batch",
    "classes_numbered_within_each_batch",
    "classes_on_last_axis",
    "divergence_from_reference_too_strong",
    "dropout_without_rescaling",
    "edges_without_graph_offsets",
    "entropy_of_forbidden_actions",
    "factorization_at_rate_for_bert",
    "first_mask_keeps_center_pixel",
    "flattened_to_wrong_shape",
    "forces_without_create_graph",
    "gathered_values_keep_their_axis",
    "inference_branch_scales_again",
    "instance_norm_with_running_statistics",
    "item_scores_in_bfloat16",
    "keep_probability_as_drop_rate",
    "labels_shifted_the_wrong_way",
    "landmarks_refined_in_bfloat16",
    "layer_decay_too_steep",
    "loss_rewrapped_to_silence_error",
    "lstm_steps_through_examples",
    "mixture_likelihood_minimized",
    "node_pooling_with_tiled_index",
    "normalization_inside_augmentation",
    "perceptual_loss_under_no_grad",
    "poisson_rate_taken_for_logarithm",
    "query_tiled_over_candidates",
    "reentrant_checkpoint_of_first_block",
    "residual_branches_at_full_scale",
    "running_statistics_cloned",
    "state_read_after_long_padding",
    "student_detached_for_teacher",
    "tagger_runs_along_the_batch",
    "terms_summed_as_numbers",
    "threshold_in_place_of_clip",
    "tversky_loss_of_logits",
    "unfrozen_after_optimizer",
    "word_dropout_ignores_mode",
]
"""Each needs a part of a check that no other case does. `python -m benchmarks.changes` runs the rest."""
CASES = cases()

pytestmark = pytest.mark.filterwarnings(
    "ignore:Using a target size", "ignore:std", "ignore:None of the inputs"
)


def each_case(form):
    wrong = pytest.mark.xfail(strict=True, raises=AssertionError)
    names = [name for name, case in CASES.items() if case.fitted] + HARDEST
    marked = [pytest.param(name, marks=[wrong] if name in STILL_WRONG[form] else []) for name in names]
    return pytest.mark.parametrize("name", marked)


def diagnose(setup):
    if setup.step:
        pytest.skip("its fault lies in a loop of its own")
    loader = DataLoader(setup.batches, batch_size=None)
    return skipscope.diagnose(
        setup.model, loader, loss=setup.loss, optimizer=setup.optimizer, steps=setup.steps, predict=False
    )


@each_case("broken")
def test_the_cause_is_named(name):
    case = CASES[name]
    diagnosis = diagnose(case(False))
    assert diagnosis.verdict != "healthy"
    assert {finding.code for finding in diagnosis.findings[:2]} & set(case.codes)
    assert all(finding.layer in diagnosis for finding in diagnosis.findings)
    assert sum(len(each.losses) for each in (diagnosis.trial, *diagnosis.remedy_trials) if each) <= 60


@each_case("fixed")
def test_the_fixed_form_is_healthy(name):
    diagnosis = diagnose(CASES[name](True))
    assert (diagnosis.verdict, diagnosis.findings) == ("healthy", ())
