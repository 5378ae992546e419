"""spconv's constants that projects read or set. Setting one has no effect: they choose among its kernels."""

ALL_WEIGHT_IS_KRSC = True
FILTER_HWIO = False
SPCONV_DO_SORT = True
SPCONV_USE_DIRECT_TABLE = True
