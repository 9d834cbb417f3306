"""The lossy transform codec for pages outside the engine. Only `--kv-codec on` imports its parts."""

# Of the packed format and the codebooks. It is part of every lossy page's name.
CODEC_VERSION = 2
# So many values are transformed together. For each value, it is the products to unpack it, and the codebook's bytes.
BAND_COLUMNS = 512
# For each value of a token's KV. It holds calibration's sums; and later two codebooks, a page and that page's numbers.
MEMORY_BYTES_PER_VALUE = 4 * BAND_COLUMNS
