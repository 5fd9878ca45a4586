import pytest

from benches.common import stats


def ranks(count):
    return stats.median(range(count, 0, -1))


@pytest.mark.parametrize(
    ("count", "low", "high"), [(1, 1, 1), (5, 1, 5), (6, 1, 6), (30, 10, 21), (100, 40, 61)]
)
def test_intervals_match_the_sign_test_tables(count, low, high):
    assert ranks(count) == stats.Estimate((count + 1) / 2, low, high, count)


def test_a_target_is_unresolved_inside_the_interval_or_with_too_few_samples():
    verdicts = [stats.verdict(ranks(30), at_most=target) for target in (21, 15, 9)]
    assert verdicts == ["met", "unresolved", "missed"]
    assert stats.verdict(ranks(5), at_most=100) == "unresolved"
