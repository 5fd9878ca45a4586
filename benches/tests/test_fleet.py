from benches.serving.fleet import arms, measure, traffic


def test_four_real_engines_hit_through_a_store_that_holds_half_of_the_working_set(tmp_path):
    turns = traffic.conversations(64, 400, seed=0)
    # Valkey tells ages in whole seconds, so a fast host must not rewrite the store within one.
    with measure.start_fleet(tmp_path, rate=25) as fleet:
        outcomes = measure.compare(fleet, turns, ["one-lru", "fleet-folder", "fleet-valkey"])
    size = measure.store_blocks(turns) * arms.BLOCK_BYTES
    for outcome in outcomes.values():
        assert 0.85 * size < outcome.stored_bytes < 1.05 * size
        # Without a store these engines would hit under 10%, and without a limit over 70%.
        assert 18 < outcome.hit_percent < 50
