from benches import gpu_faults


def test_the_hardware_fault_checks_run_on_cpu_tensors(capfd):
    sizes = ["--races=3", "--kills=3", "--pool=64MiB", "--window=0.01"]
    assert gpu_faults.main(["--device=cpu", *sizes]) is None
    printed = capfd.readouterr().out
    assert all(f"{part}: done" in printed for part in ("order", "kills", "memory", "pinning"))
