"""Measures the rates for `device_rates`, in a separate process because it loads torch.

No engine may beat a ceiling, so each rate is the best of several methods and several tries.
"""

import json
import sys
import time
from collections.abc import Callable

import torch

GPU_SIDE = 8192
FIRST_WITH_FP8 = (8, 9)  # As a compute capability.
TRIES = 5
TRY_S = 0.02  # Long enough to hide a launch, and too short for a GPU to reach its power cap.


def best_s(work: Callable[[], object], device: str) -> float:
    def timed_s(repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / repeats

    timed_s(1)
    once_s = timed_s(1)
    if once_s > 1:  # A dtype that the device only emulates.
        return once_s
    return min(timed_s(max(round(TRY_S / once_s), 1)) for _ in range(TRIES))


def bandwidth(device: str) -> float:
    size = min(2**31, torch.cuda.mem_get_info()[0] // 4) if device == "cuda" else 2**28
    source = torch.ones(size // 4 // 4096, 4096, device=device)
    target, vector = torch.zeros_like(source), torch.ones(4096, device=device)
    return source.nbytes * max(
        2 / best_s(lambda: target.copy_(source), device),
        1 / best_s(source.sum, device),
        1 / best_s(lambda: source @ vector, device),
    )


def matrix_rate(device: str, dtype: str) -> float:
    side = GPU_SIDE if device == "cuda" else 1024
    left, right = torch.randn(2, side, side, device=device).to(getattr(torch, dtype))
    return 2 * side**3 / best_s(lambda: left @ right.T, device)


def fp8_rate() -> float:
    """Return the FP8 matrix rate, or 0 on a card without FP8 arithmetic."""
    if torch.cuda.get_device_capability() < FIRST_WITH_FP8:
        return 0.0
    side, scale = GPU_SIDE, torch.ones((), device="cuda")
    left, right = torch.randn(2, side, side, device="cuda").to(torch.float8_e4m3fn)

    def multiply() -> torch.Tensor:
        return torch._scaled_mm(
            left, right.T, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True
        )

    return 2 * side**3 / best_s(multiply, "cuda")


def main() -> None:
    dtype = sys.argv[1]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which an engine may use.
    began, began_cpu = time.perf_counter(), time.process_time()
    rates = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "is_gpu": device == "cuda",
        "bytes_per_s": bandwidth(device),
        # An engine may widen 16-bit values where a processor is faster with 32.
        "flops_per_s": max(matrix_rate(device, each) for each in {dtype, "float32"}),
    }
    cores = (time.process_time() - began_cpu) / (time.perf_counter() - began)
    undisturbed = device == "cuda" or cores > 0.65 * torch.get_num_threads()
    print(json.dumps({"rates": rates, "undisturbed": undisturbed}), flush=True)
    if device == "cuda":  # The last line counts, so a failure from here on loses only this rate.
        rates["narrow_flops_per_s"] = {"fp8": fp8_rate()}
        print(json.dumps({"rates": rates, "undisturbed": undisturbed}))
