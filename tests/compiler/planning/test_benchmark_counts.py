"""The gains on the benchmarks, guarded by what their plans for a Hopper card launch and hold."""

import numpy as np
import pytest

import ofx
from benchmarks import applications, experiments, field, notebooks, papers, preprints, studies, theses, workloads
from ofx.compiler.planning.plan import count_launches
from tests.compiler.interpreted import plan_of

# The most launches, and megabytes of temporary memory.
LIMITS = [
    (field, "int8_weights", 8, 1),
    (field, "decode_batch", 1150, 620),
    (field, "policy_rollout", 4, 11),
    (field, "training_in_scan", 2, 2),
    (field, "soft_alignment_grad", 6, 1450),
    (field, "nucleus_filter", 24, 70),
    (field, "nearest_neighbours", 680, 170),
    (field, "convnext_grad", 28, 1000),
    (workloads, "lstm_grad", 2060, 560),
    (workloads, "heat_stencil", 13, 70),
    (workloads, "leapfrog", 3, 3),
    (workloads, "ensemble_grad", 1, 1),
    (applications, "asian_option_greeks", 17, 115),
    (applications, "tagger_crf_grad", 12, 560),
    (studies, "meta_learning_grad", 125, 1700),
    (studies, "filtered_back_projection", 11, 190),
    (experiments, "ldpc_decoding", 46, 450),
    (experiments, "trajectory_optimisation", 7, 20),
    (papers, "photonic_cavity", 115, 110),
    (papers, "arrhythmia_grad", 90, 1100),
    (papers, "credit_portfolio_tail", 18, 1100),
    (theses, "stereo_cost_volume", 24, 300),
    (theses, "diffeomorphic_registration_grad", 70, 1350),
    (theses, "stochastic_reconfiguration", 25, 850),
    (notebooks, "holt_winters_grad", 11, 800),
    (notebooks, "resonance_fingerprints", 9, 100),
    (notebooks, "potts_pseudolikelihood_grad", 16, 950),
    (preprints, "fluorescence_parafac", 186, 900),
    (preprints, "population_pharmacokinetics_grad", 20, 1150),
]


@pytest.mark.parametrize(("suite", "name", "launches", "megabytes"), LIMITS, ids=[each[1] for each in LIMITS])
def test_a_plan_is_no_worse_than_it_was(suite, name, launches, megabytes, monkeypatch):
    # Only the shapes matter, and the values would take gigabytes.
    monkeypatch.setattr(suite, "normal", lambda *shape, scale=1, dtype=np.float32: np.zeros(shape, dtype))
    function, arguments = suite.WORKLOADS[name](ofx, ofx.numpy, True)
    leaves, structure = ofx.tree.flatten(arguments)
    plan = plan_of(lambda *leaves: function(*ofx.tree.unflatten(structure, leaves)), *leaves)
    assert count_launches(plan.steps) <= launches
    assert plan.arena_bytes <= megabytes * 1e6
