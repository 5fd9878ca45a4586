"""Sizes the engines, starts them, and runs the unfinished rounds of the chosen experiments."""

import contextlib
import itertools
import math
import shlex
import sys
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benches.blowup import components, fleet, models, reference, rounds
from benches.blowup.experiments import SERVED
from benches.blowup.fleet import CPU, Fleet, Setup
from benches.blowup.options import MODULE, SPARE_TOKENS, Options
from benches.blowup.prompts import Prompts
from benches.blowup.records import Section
from benches.blowup.results import Results
from benches.blowup.rounds import Round
from benches.blowup.target import HBM, LMCACHE, OFFLOADER, STARTABLE_ARMS
from benches.common import host, peers
from benches.common.errors import BenchError
from harness import isolation

_GPU_MEM = 0.85
_POOL_PROMPTS = 4
# The engine's cache is small here, since room for one more prompt adds four cold prefills to each
# pass over a working set of four times its size.
_OVERFLOW_POOL_PROMPTS = 2
_POOL_SPARE_TOKENS = 4096
# LMCache starts to evict when it is 80% full.
_DRAM_HEADROOM = 1.4

Work = list[tuple[Section, list[Round]]]


def prepare(options: Options, arguments: Sequence[str]) -> None:
    """Checks and downloads what it can. If LMCache will run, it then isolates the network."""
    served = [name for name in options.only if name in SERVED]
    if served and not options.urls:
        _choose_arms(options)
    for name in served:
        if not any(round_.arms for round_ in SERVED[name].plan(options)):
            print(f"blowup: {name} has nothing to run on these arms", file=sys.stderr)
    if isolation.is_isolated():
        isolation.bring_up_loopback()
    elif served and not options.urls and LMCACHE in options.arms:
        peers.require_installed(LMCACHE)
        if "components" in options.only:
            components.tokenizer_file(options.tokenizer)
        if options.model not in models.GENERATED:
            models.download(options.model)
        isolation.reexecute_isolated(["-m", MODULE, *arguments], peers.QUIET_ENVIRONMENT)


def _choose_arms(options: Options) -> None:
    on_cpu = fleet.platform() == CPU
    if on_cpu and OFFLOADER in options.arms:
        raise BenchError("vLLM's own offloader does not work on its CPU backend")
    if on_cpu and (options.gpu_mem or options.dram_gpu_mem):
        raise BenchError("this vLLM runs on the CPU: size its pool with --pool-prompts")
    if not on_cpu and (options.pool_prompts or not options.dram):
        raise BenchError("on a GPU, size vLLM's pool with --gpu-mem, and give --dram")
    if (options.hbm and on_cpu) or (HBM in options.arms and not options.hbm):
        raise BenchError(f"the {HBM} arm needs a GPU, and --hbm")
    absent = (HBM, OFFLOADER) if on_cpu else (HBM,)
    options.arms = options.arms or [arm for arm in STARTABLE_ARMS if arm not in absent]
    if options.hbm and HBM not in options.arms:
        options.arms = [*options.arms, HBM]


def run(options: Options, arguments: Sequence[str], results: Results) -> None:
    command = shlex.join(["python", "-m", MODULE, *arguments])
    if "components" in options.only:
        section = results.section("components", options.tokenizer, _host_settings())
        if not section.timings_ms:
            section.timings_ms = components.measure(components.tokenizer_file(options.tokenizer))
            section.commands.append(command)
            results.save()
    with tempfile.TemporaryDirectory(prefix="blowup-") as scratch:
        groups = _work_by_setup(options, results, Path(scratch))
        seed = uuid.uuid4().hex  # No cache, however long it has run, has seen these prompts.
        for setup, work in groups.items():
            for names in _fleets(options, setup, work):
                with _started(options, setup, names, results.folder / "logs") as running:
                    prompts = _warm_up(running, seed, options.tokens)
                    for section, planned in work:
                        if left := rounds.remaining(section, planned, names):
                            section.commands += [] if command in section.commands else [command]
                            rounds.run(left, section, results, running, prompts)


def _work_by_setup(options: Options, results: Results, scratch: Path) -> dict[Setup | None, Work]:
    """Experiments with equal setups share their engines."""
    served = [name for name in options.only if name in SERVED]
    groups: dict[Setup | None, Work] = {}
    model = None
    if served and not options.urls:
        model = models.prepare(options.model, scratch, on_cpu=fleet.platform() == CPU)
    for name in served:
        setup = setup_for(options, model, name) if model else None
        settings = {"tokens": options.tokens, **_host_settings()}
        settings |= setup.describe() if setup else {"urls": options.urls}
        settings |= {"kvcache_build": host.kvcache_build()} if setup else {}
        settings |= {key: str(getattr(options, key)) for key in SERVED[name].SETTINGS}
        section = results.section(name, options.model, settings)
        if setup:
            section.facts["dram_tokens"] = setup.dram_gib * 2**30 // setup.model.kv_bytes_per_token
        groups.setdefault(setup, []).append((section, list(SERVED[name].plan(options))))
    return groups


def setup_for(options: Options, model: models.Model, experiment: str) -> Setup:
    if model.context < options.tokens + SPARE_TOKENS:
        raise BenchError(
            f"{options.model} has a context of {model.context} tokens, so --tokens can be "
            f"{model.context - SPARE_TOKENS} at most"
        )
    platform, overflows = fleet.platform(), experiment == "overflow"
    prompts = options.pool_prompts or (_OVERFLOW_POOL_PROMPTS if overflows else _POOL_PROMPTS)
    pool_tokens = prompts * options.tokens + _POOL_SPARE_TOKENS
    working_set = pool_tokens * max(options.overflow if overflows else [1])
    dram = options.dram or _DRAM_HEADROOM * max(working_set, pool_tokens) * model.kv_bytes_per_token
    gpu_mem = None if platform == CPU else options.gpu_mem or _GPU_MEM
    return Setup(
        platform=platform,
        model=model,
        max_model_len=options.tokens + SPARE_TOKENS,
        tp=options.tp,
        attention_backend=options.attention_backend or fleet.ATTENTION_BACKENDS[platform],
        pool_tokens=pool_tokens if platform == CPU else None,
        gpu_mem=gpu_mem,
        dram_gpu_mem=options.dram_gpu_mem or gpu_mem,
        dram_gib=math.ceil(dram / 2**26) / 16,
        hbm_bytes=options.hbm,
        vllm_args=tuple(options.vllm_args),
    )


def _host_settings() -> dict[str, Any]:
    hardware = host.hardware()
    return {"cpu": hardware["cpu"], "cores": hardware["cores"], "versions": host.versions()}


def _fleets(options: Options, setup: Setup | None, work: Work) -> Iterator[list[str]]:
    """Starts the arms that have work left: together if they fit, so that they can alternate."""
    left = itertools.chain.from_iterable(rounds.remaining(s, r, options.arms) for s, r in work)
    needed = {arm for round_ in left for arm in round_.arms}
    names = [arm for arm in options.arms if arm in needed]
    if len(names) > 1 and setup is not None and not setup.fits_together(names):
        for section, _ in work:
            section.facts["arms_not_alternated"] = 1
        yield from ([name] for name in names)
    elif names:
        yield names


def _started(
    options: Options, setup: Setup | None, names: list[str], logs: Path
) -> contextlib.AbstractContextManager[Fleet]:
    if setup is None:
        return contextlib.nullcontext(fleet.attach({name: options.urls[name] for name in names}))
    print(f"blowup: starting {', '.join(names)}; logs are in {logs}", file=sys.stderr)
    return fleet.start(setup, names, logs)


def _warm_up(running: Fleet, seed: str, tokens: int) -> Prompts:
    first, *_ = running.targets.values()
    prompts = Prompts.for_server(first.server, seed)
    text = prompts.text("first request", reference.scaled(reference.LOADS[0].tokens, tokens))
    for target in running.targets.values():
        batch = target.burst("first request", [text], reference.OUTPUT_TOKENS)
        if batch.failed:
            raise BenchError(f"{target.arm} failed its first request: {batch.requests[0].error}")
        if target.probe is not None:
            target.first_request = batch
    return prompts
