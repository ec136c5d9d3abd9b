"""Holds every number that a cell's verdict depends on. docs/measuring.md lists them."""

# The work.
MAX_FAILED_SHARE = 0.01
MIN_DELIVERED_SHARE = 0.98
MAX_DELIVERED_SHARE = 1.02
PROMPT_TOLERANCE = 0.02
ADDED_TOKENS = 2  # What a server may add to each prompt, such as BOS,
TEMPLATE_TOKENS = 128  # and with a chat template.
CACHE_TOLERANCE = 0.10
OWN_TEXT_CACHED_SHARE = 0.90  # We do not know how much the user's own prompts share.
MIN_CUT_TOKENS = 256  # No server cuts prompts shorter than this.
ROUND_CUT_TOKENS = 512
CUT_LENGTH_SPREAD = 1.25  # Prompts that differ by this factor do not count the same by chance.

# The stream.
MAX_TOKENS_PER_CHUNK = 1.5
BURST_GAP_MS = 0.3  # Chunks that are closer than this came together.
MAX_BURST_TOKENS = 8  # What speculation may yield with the first token,
MAX_BURST_CHUNKS = 17  # and in a later step, with llama.cpp's longest usual draft.
MIN_PACE_MS = 1.0  # A server with less than this per token is so fast that buffering hides nothing.
MIN_HELD_MS = 20.0
MAX_LINGER_SHARE = 0.05  # Of a request's time.
# Of the requests. Past these shares, the figures that a distortion touches are unknown.
MAX_DISTORTED_SHARE = 1 / 3
MAX_MISCOUNTED_SHARE = 0.02

# The client.
MAX_WORKER_CPU = 0.90
MIN_CPU_WINDOW_S = 0.5
LAG_FLOOR_MS = 5.0  # A delay under this is never reported,
LAG_SHARE_OF_TTFT = 0.10  # nor one under this share of the mean TTFT.
SUSPECT_SHORTFALL = 0.05  # Of the concurrency or the rate that was asked for.
INVALID_SHORTFALL = 0.20
MAX_CLOCK_SHARE = 0.01  # A clock's uncertainty, against the cell's duration.

# The shape of the run.
MIN_STALL_MS = 500.0
MIN_STALL_SHARE = 0.05  # Of the cell's duration.
COLD_START_FACTOR = 3.0
PREFILL_ALLOWANCE = 1.5
PAUSE_FACTOR = 50.0  # Against the median gap between chunks.
LONE_PAUSE_FACTOR = 20.0  # The same, for a silence that stands out from the cell's others,
STANDS_OUT_FACTOR = 3.0  # by this much against the third longest.
SAME_STEP_SHARE = 0.05  # A first token this soon after a silence, against its length, ended it.
ATTENTION_TOKENS = 2048  # A prompt this long may cost twice as much per token as a short one.
MIN_REQUESTS_FOR_TREND = 12
MAX_WAIT_SLOPE = 0.04  # Seconds of added wait for each second of load: about the overload.
MIN_WAIT_GROWTH = 0.5  # Against the early wait,
MIN_WAIT_GROWTH_MS = 25.0  # and in all.
MIN_STEADY_SHARE = 0.5
MIN_SAMPLES = {"p90": 10, "p99": 100}

# The machine. docs/profiling.md lists these.
MAX_OTHERS_CPU_SHARE = 0.25  # Of the cores. It counts only if less is left free than
MIN_FREE_CORES = 1.0  # this,
MIN_FREE_CPU_SHARE = 0.2  # or than this.
MAX_THROTTLED_SHARE = 0.25
MAX_OTHERS_GPU_ACTIVITY = 0.05
