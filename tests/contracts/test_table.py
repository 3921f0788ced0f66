"""The table leaves no feature out, and no pair of features."""

import itertools

import mpt
from tests.contracts.table import FEATURES, RULES, SAMPLE, TABLE, Row

POSSIBLE = [row for row in itertools.starmap(Row, itertools.product(*FEATURES)) if row.is_possible]


def combinations(rows, size):
    return {features for row in rows for features in itertools.combinations(row._asdict().items(), size)}


def test_every_two_features_that_can_be_combined_meet_in_a_row():
    assert set(TABLE) <= set(POSSIBLE)
    assert combinations(POSSIBLE, 2) - combinations(TABLE, 2) == set()


def test_the_sample_has_every_feature_and_has_it_where_it_can_be_sharded():
    assert combinations(SAMPLE, 1) == combinations(POSSIBLE, 1)
    shardable = [row for row in SAMPLE if row.entry != "Context"]
    assert combinations(POSSIBLE, 1) - combinations(shardable, 1) == {(("entry", "Context"),)}


def test_every_built_in_rule_is_in_the_table():
    classes = [value for value in vars(mpt).values() if isinstance(value, type) and issubclass(value, mpt.Optimizer)]
    assert set(classes) - {kind for kind, _ in RULES.values()} == {mpt.Optimizer}
