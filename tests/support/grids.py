"""A grid of each kind that `NumberFormat` can describe."""

from launcher_jobs.formats import NumberFormat

# The levels of llama.cpp's IQ4_NL.
TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

GRIDS = {
    "3 bits": NumberFormat(3),
    "6 bits": NumberFormat(6, group_size=64),
    "signed 3 bits": NumberFormat(3, symmetric=True, signed_scales=True),
    "signed 4 bits": NumberFormat(4, symmetric=True, signed_scales=True, scale_dtype="float16"),
    "float offsets": NumberFormat(4, float_offset=True, scale_dtype="float16"),
    "a table": NumberFormat(4, symmetric=True, signed_scales=True, levels=TABLE, scale_dtype="float16"),
}
