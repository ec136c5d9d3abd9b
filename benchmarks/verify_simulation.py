"""Counts the outcomes that `verify` gives simulated engines, sound but noisy or faulty.

    python -m benchmarks.verify_simulation --runs 100

A probe is right if its margin is positive. Part of the margin belongs to the probe, and the rest is
rounding noise that is drawn anew for each batch or first line. A fault spoils a share of the
replies under load, whatever their margin.
"""

import argparse
import math
import random
from collections import Counter
from statistics import NormalDist

from harness.results.verification import Condition
from harness.verify.decide import decide
from harness.verify.evidence import Evidence, Reply, Symptom
from harness.verify.probes import depths_up_to

DEPTHS = depths_up_to(200)
ROUNDS = (8, 16, 32, 64, 128)  # 992 probes under load in all.
# The model's own share of misses, the share of the margin's variance that is noise, and the fault.
ENGINES = [
    (0.01, 0.1, 0.0),
    (0.01, 0.3, 0.0),
    (0.07, 0.1, 0.0),
    (0.07, 0.3, 0.0),
    (0.07, 0.5, 0.0),
    (0.0001, 0.1, 0.01),
    (0.01, 0.1, 0.03),
    (0.07, 0.3, 0.15),
]


def outcome(misses: float, noise: float, fault: float, seed: int) -> str:
    chance, mean = random.Random(seed), NormalDist().inv_cdf(1 - misses)
    evidence = Evidence(engine="", workload="", load="", streams=8, longest_context=200)
    evidence.repeatable = evidence.finished_round = True

    def is_right(margin: float) -> bool:
        return chance.gauss(margin, math.sqrt(noise)) > 0

    for size in ROUNDS:
        for at, loaded in enumerate([False] * max(size, 12) + [True] * 4 * size):
            margin = chance.gauss(mean, math.sqrt(1 - noise))
            reply = Reply(loaded=loaded, depth=DEPTHS[at % len(DEPTHS)])
            reply.conditions = {Condition.BATCH} if loaded else set()
            if not is_right(margin) or (loaded and chance.random() < fault):
                reply.symptom = Symptom.WRONG_CODE
                # A request that was sent alone gets the same reply again.
                reply.right_alone = loaded and all(is_right(margin) for _ in range(4))
            evidence.replies.append(reply)
        if (found := decide(evidence).outcome) == "fail":
            break
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    for misses, noise, fault in ENGINES:
        counts = Counter(outcome(misses, noise, fault, seed) for seed in range(runs))
        engine = f"own misses {misses:.2%}, noise {noise:.0%}, fault {fault:.0%}"
        print(f"{engine}: {dict(sorted(counts.items()))}", flush=True)


if __name__ == "__main__":
    main()
