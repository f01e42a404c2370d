"""Sizes past which input is refused before it is loaded."""

PIXELS = 100_000_000
ARRAY_BYTES = 4 * 2**30
SHEET_BYTES = 2**30
SITES = 20_000
SUMMED_SITES = 200
CLASSES = 1_000
MODALITIES = 64
CHANNELS = 20_000
SAMPLES = 10_000_000
NAME_LENGTH = 200
NOTICE_LENGTH = 2_000
STATISTICS = 64
BUDGET = 10**15
MESSAGE_BYTES = 2**30
TOO_LARGE_A_MESSAGE = "it is over the limit of 1 GiB for one message. Choose a smaller encoder."
