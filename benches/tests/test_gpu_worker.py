from benches.gpu import worker


def test_the_hardware_check_runs_on_cpu_tensors(capfd):
    assert worker.main(["--device=cpu", "--tokens=64", "--samples=2"]) is None
    printed = capfd.readouterr().out
    assert "check_layouts: passed" in printed
    assert "DRAM: 64 tokens" in printed
