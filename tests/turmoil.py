"""A seeded workload of preemptions and aborts, for engines whose copies are slow."""

import random

from vllm.v1.request import RequestStatus

from tests.simulation import BLOCK, LOADING
from tests.support import eventually, fresh_prompt


def run_turmoil(engine, daemon, seed, count=60):
    """Returns the requests, once the engine and the daemon hold nothing for them."""
    rng = random.Random(seed)
    stems = [fresh_prompt(rng.randrange(1, 7 * BLOCK)) for _ in range(8)]
    # These are all admitted, and then outgrow the pool.
    requests = [engine.add(fresh_prompt(BLOCK - 2), max_tokens=130) for _ in range(8)]
    aborted_while, wanted = set(), {LOADING, RequestStatus.WAITING, RequestStatus.RUNNING}
    for added in range(10 * count):
        # When a load comes depends on the host's timing.
        if added >= count and wanted <= aborted_while:
            break
        prompt = rng.choice(stems) + fresh_prompt(rng.choice([0, 3, BLOCK]))
        requests.append(engine.add(prompt, max_tokens=rng.choice([1, 40, 130])))
        for _ in range(rng.randrange(30)):
            engine.step()
            live = [request for request in requests if not request.is_finished()]
            for victim in live:
                chance = 0.05 if victim.status == LOADING else 0.001
                if victim.status not in aborted_while or rng.random() < chance:
                    aborted_while.add(victim.status)
                    engine.abort(victim)
    engine.drain()
    assert sum(request.num_preemptions for request in requests) > 0
    assert wanted <= aborted_while
    engine.forget()
    eventually(lambda: daemon.status()["leases"] == 0)
    return requests


def replayed_fraction(engine, requests):
    """Whatever was stored must be right, which the model checks as it reads."""
    hits = sum(engine.serve(list(request.all_token_ids)) for request in requests)
    return hits / sum(request.num_tokens for request in requests)
