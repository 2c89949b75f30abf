"""Which tests `scripts/test --quick` leaves out, to need only the Python packages and two minutes on two cores.

A new test is in the quick run unless it uses one of these fixtures or is marked `slow`.
"""

LEFT_OUT = "slow tests, and those that need root, Slurm, Modal, sshd, Apptainer, PyTorch, a browser, the CUDA compiler or a download"

MARKERS = {"slow", "smollm"}
# Some tests take the backend as a parameter, and ask for its fixture only as they run.
BACKENDS = ("slurm", "modal", "ssh", "login_node")
FIXTURES = {
    *BACKENDS,
    "cluster",
    "box",
    "apptainer",
    "torch_python",
    "old_jax_python",
    "mismatched_jax",
    "browser",
    "llama_cpp",
    "run_lane",
    "disk",
}

# This runs although it uses `run_lane`: it takes the tiny model through every lane.
KEPT = {"test_training_starts_from_the_quantized_model_and_has_its_kl"}

# Folders, files and test functions that count as marked `slow`.
SLOW = {
    # These need root, a browser, a compiler or the package index.
    "test_a_run_recovers",
    "test_a_fault_over_ssh_loses_and_repeats_nothing",
    "test_the_logits_are_those_of_transformers",
    "test_the_page_in_a_browser",
    "test_check.py",
    "test_without_the_compiler_the_check_is_an_estimate_and_names_the_extra",
    "test_the_base_install_has_no_jax_and_names_the_line_that_adds_it",
    # These take several seconds each.
    "end_to_end",
    "test_rewrites_reach_lalamo",
    "test_lalamo_chat_runs_in_float32_with_xla_attention",
    "test_the_batch_schedulers_cache_follows_the_activations",
    "test_a_table_by_card_counts_what_is_live",
    "test_auto_takes_the_cheapest_of_the_backends_cards_that_fits",
    "test_auto_chooses_on_the_device_what_check_foresaw",
    "test_after_running_out_of_memory_a_lane_steps_down_its_ladder",
    "test_the_sweep_matches_lalamos",
    "test_the_result_is_yaqas_fixed_point",
    "test_feedback_inside_groups_and_the_scale_search_each_lower_the_stored_objective",
    "test_the_kernels_pass_is_the_loops",
    "test_a_format_that_cannot_work_is_refused_before_calibration",
    "test_rounding_steps",
    "test_a_batch_gives_each_matrix_its_own_result",
    "test_round_to_nearest_with_the_rotation_is_lalamos",
    "test_the_factorization_matches_lalamos",
    "test_the_factors_are_rotated_with_the_weights",
    "test_lalamo_gets_the_codes_exactly",
    "test_panels_hold_a_symmetric_matrix",
    "test_only_rewrites_that_change_numbers_tell_cards_apart",
    "test_a_job_planned_for_a_gpu_does_not_run_on_cpu",
    "test_scatter_atomics_are_left_out_on_the_current_jaxlib_where_they_are_fatal",
}


def is_left_out(item):
    if item.originalname in KEPT:
        return False
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return bool(
        MARKERS & {marker.name for marker in item.iter_markers()}
        or FIXTURES & set(item.fixturenames)
        or SLOW & {item.originalname, *item.path.relative_to(item.config.rootpath).parts}
        or any(isinstance(value, str) and value in BACKENDS for value in parameters)
    )
