from benches.serving import capacity


def test_a_real_engine_and_a_pool_of_its_size_hold_a_cycle_that_neither_could(tmp_path):
    figures = {figure.name: figure.estimate.value for figure in capacity.run(tmp_path, 16, 4)}
    assert figures["tokens hit"] > 90
    assert figures["tokens from kvcache"] > 80
