"""What a comparison says of losses, several models, shared storage and single casts."""

from dataclasses import replace

import pytest
from common import data, net, traced_fit
from corpus import PAIRS, against_a_reference

import precaudit
from precaudit import compare
from precaudit.records import migration


def compared(name):
    return compare(PAIRS[name].a(), PAIRS[name].b())


def test_a_loss_that_alone_differs_is_listed():
    diff = compared("a detached term with another weight")
    assert [value.name for value in diff.values if not value.agrees] == ["loss given to backward"]
    assert "0.5" in diff.difference


def test_a_loss_from_other_ops_is_a_warning():
    (warning,) = compared("a stand-in for the loss").warnings
    assert warning.startswith("The loss given to backward differs in step 0")


def test_a_scaled_or_divided_loss_is_no_warning():
    assert not compared("a loss that is scaled by hand").warnings
    assert not compare(traced_fit(net(), data()), traced_fit(net(), data(), parts=4)).warnings


def test_saved_models_are_paired_and_the_report_says_how(tmp_path):
    against_a_reference(1).save(tmp_path / "b.precaudit")
    diff = compare(against_a_reference(0), precaudit.load(tmp_path / "b.precaudit"))
    assert diff.verdict == "identical"
    assert any("b's Sequential is a's first model" in line for line in diff.evidence)


def as_in_format_2(run):
    """Without losses, draws, the models' prefixes and the places of starting values."""
    kept = [
        replace(seen, memory=None) for seen in run.record.observations if seen.kind not in ("loss", "draw")
    ]
    return precaudit.Trace(migration.up_to_date(replace(run.record, observations=kept, models=()), 2))


@pytest.mark.parametrize("shared", [False, True])
def test_an_older_trace_compares_with_a_new_one(shared):
    old, new = as_in_format_2(against_a_reference(1, shared=shared)), against_a_reference(0, shared=shared)
    for diff in (compare(old, new), compare(new, old)):
        assert (diff.verdict, diff.warnings) == ("identical", ())


def test_shared_storage_is_named():
    diff = compared("a reference in the policy's storage")
    assert diff.origin_run == "a" and "shares its storage with" in diff.difference


@pytest.mark.parametrize(
    ("name", "run"), [("a timestep in bf16", "b"), ("a timestep in bf16, as run a and in parts", "a")]
)
def test_an_extra_cast_is_the_origin(name, run):
    diff = compared(name)
    assert (diff.origin.op, diff.origin_run, diff.harmful) == ("aten._to_copy", run, True)


def test_a_row_alone_is_compared_with_that_row_of_the_batch():
    diff = compared("a row alone and in a batch")
    assert [value.combined for value in diff.values if value.kind == "output"] == ["the rows in common"]
