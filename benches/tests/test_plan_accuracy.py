"""`make plan-accuracy`: its verdicts, and one short round on a real engine."""

from dataclasses import replace

from benches.serving.plan_accuracy import compare, measure
from benches.serving.plan_accuracy.deployments import DEVELOPMENT, Sizes
from benches.serving.plan_accuracy.measure import Outcome, Round


def test_one_round_out_of_bounds_misses_a_target():
    before, after = Outcome(10, 900), Outcome(50, 100)
    near, far = Round(before, Outcome(47.1, 124), after), Round(before, Outcome(53.1, 74), after)
    assert compare.describe({"one": [near, near]}).count("2 of 2 rounds, met") == 2
    assert compare.describe({"one": [near], "other": [far]}).count("1 of 2 rounds, missed") == 2


def test_a_round_predicts_the_hits_that_a_disk_adds(tmp_path):
    chat = DEVELOPMENT["dev-chat"]
    # These caches are too small for the conversations, in whatever order their turns come.
    sizes = {"before": Sizes(engine=18, dram=6), "after": Sizes(engine=18, dram=6, disk=256)}
    short = replace(chat, traffic=replace(chat.traffic, requests_each=4), **sizes)
    (found,) = measure.rounds(short, 1, tmp_path)
    assert found.after.hit_percent > found.before.hit_percent + 10
    assert abs(compare.hit_error(found)) <= compare.HIT_POINTS_MAX
