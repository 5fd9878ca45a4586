"""Compare kvcache with LMCache, Mooncake and no connector on this host, arms alternated."""

import argparse
import contextlib
import json
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path

from benches.common import arms, host, peers, report
from benches.common.errors import BenchError
from benches.common.sampling import Samples
from benches.micro import lookup
from benches.serving import reload, throughput
from harness import isolation, small_models
from harness.engine import EngineError
from harness.native import NativeError
from harness.process import ProcessError

_MODULE = "benches.side_by_side"
_LIGHT = "reload-light"
_ARMS = {
    "reload": reload.ARMS,
    _LIGHT: reload.ARMS,
    "throughput": throughput.ARMS,
    "lookup": lookup.ARMS,
}
_FIGURES = {
    "reload": reload.figures,
    _LIGHT: reload.figures,
    "throughput": throughput.figures,
    "lookup": lookup.figures,
}

Plan = Mapping[str, Sequence[str]]
"""The arms of each experiment to run."""


def main() -> None:
    options = _parse_options()
    try:
        plan = _plan(options.only, options.arms)
        _prepare(plan)
        _measure(plan, options.samples, options.dtype, options.json)
    except (BenchError, EngineError, NativeError, ProcessError) as error:
        sys.exit(f"side_by_side: {error}")
    except KeyboardInterrupt:
        sys.exit("side_by_side: interrupted")


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"python -m {_MODULE}", description=__doc__)
    parser.add_argument(
        "--only",
        type=_names(list(_ARMS)),
        default=list(_ARMS),
        help=f"experiments, from {','.join(_ARMS)} (default: all)",
    )
    parser.add_argument(
        "--arms",
        type=_names(list(arms.BACKENDS)),
        help=f"from {','.join(arms.BACKENDS)} (default: all, but no peers for throughput)",
    )
    parser.add_argument(
        "--samples",
        type=int,
        help=f"per arm, after warm-up (default: reload {reload.SAMPLES}, "
        f"throughput {throughput.SAMPLES}, lookup {lookup.SAMPLES})",
    )
    parser.add_argument(
        "--dtype",
        choices=arms.DTYPES,
        default=host.fastest_dtype(),
        help="of the model and its KV cache (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write raw samples and figures")
    options = parser.parse_args()
    if options.samples is not None and options.samples < 1:
        parser.error("--samples must be at least 1")
    if options.json is not None:
        # Opening the file now reports a bad path before the run rather than after it.
        try:
            options.json.parent.mkdir(parents=True, exist_ok=True)
            options.json.open("a").close()
        except OSError as error:
            parser.error(f"--json: {error}")
    return options


def _names(known: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return [name for name in known if name in names]

    return parse


def _plan(experiments: Sequence[str], chosen: Sequence[str] | None) -> Plan:
    plan = {}
    for experiment in experiments:
        names = chosen or _ARMS[experiment]
        if experiment == "lookup":
            names = [name for name in names if name in lookup.ARMS]
        if names:
            plan[experiment] = names
    if not plan:
        raise BenchError(f"lookup needs one of the arms {', '.join(lookup.ARMS)}")
    return plan


def _prepare(plan: Plan) -> None:
    """Fetch the model, and then isolate the network if LMCache or Mooncake will run."""
    if isolation.is_isolated():
        isolation.bring_up_loopback()
        return
    used_peers = [name for name in peers.NAMES if any(name in names for names in plan.values())]
    for name in used_peers:
        peers.require_installed(name)
    if plan.keys() != {"lookup"}:
        arms.download_model()
    if used_peers:
        isolation.reexecute_isolated(["-m", _MODULE, *sys.argv[1:]], peers.QUIET_ENVIRONMENT)


def _measure(plan: Plan, rounds: int | None, dtype: str, json_path: Path | None) -> None:
    experiments: dict[str, object] = {}
    hardware = host.hardware()
    document = {
        "command": shlex.join(["python", "-m", _MODULE, *sys.argv[1:]]),
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "hardware": hardware,
        "versions": host.versions(),
        "model": arms.MODEL,
        "dtype": dtype,
        "experiments": experiments,
    }
    folder = Path(tempfile.mkdtemp(prefix="kvcache-bench-"))
    print(f"Logs, kept if the run fails: {folder}", file=sys.stderr)
    figures = {}
    try:
        for name, names in plan.items():
            samples = _run(name, names, rounds, dtype, folder / name)
            figures[name] = list(_FIGURES[name](samples))
            summary = [figure.to_json() for figure in figures[name]]
            experiments[name] = {"figures": summary, "samples": samples}
    finally:  # A failure in one experiment does not lose those before it.
        if figures:
            print(f"\nMeasured on {hardware['cores']} cores of {hardware['cpu']}, in {dtype}\n")
            print(report.table(figures))
            if json_path is not None:
                json_path.write_text(json.dumps(document, indent=2) + "\n")
    shutil.rmtree(folder)


def _run(
    experiment: str, names: Sequence[str], rounds: int | None, dtype: str, folder: Path
) -> Samples:
    """Run one experiment on servers of its own, so that it inherits nothing from another."""
    folder.mkdir()
    print(f"{experiment}: starting {', '.join(names)}; about a minute each", file=sys.stderr)
    if experiment == "lookup":
        return lookup.run(names, rounds or lookup.SAMPLES, folder)
    # vLLM's scheduler spins while it waits. With no core left for it, a third of short requests
    # stall for 100 ms or more in every arm. Throughput leaves none, so that stores must compete.
    cores = host.hardware()["cores"]
    threads = cores if experiment == "throughput" else max(1, cores - 1)
    model = arms.MODEL
    if experiment == _LIGHT:
        model = str(small_models.write(folder / "model", reload.LIGHT_SHAPE))
    with contextlib.ExitStack() as stack:
        running = {
            name: stack.enter_context(arms.start(name, dtype, threads, folder, model))
            for name in names
        }
        if experiment == "throughput":
            return throughput.run(running, rounds or throughput.SAMPLES)
        return reload.run(running, rounds or reload.SAMPLES)


if __name__ == "__main__":
    main()
