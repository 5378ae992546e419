"""`MinkowskiEngine.utils`: preparing points and batches, and drawing weights."""

from voxtool.minkowski.names import refusing
from voxtool.minkowski.utils.collation import (
    SparseCollation,
    batch_sparse_collate,
    batched_coordinates,
    sparse_collate,
)
from voxtool.minkowski.utils.init import kaiming_normal_
from voxtool.minkowski.utils.quantization import (
    fnv_hash_vec,
    ravel_hash_vec,
    sparse_quantize,
    unique_coordinate_map,
)

__all__ = [
    "SparseCollation",
    "batch_sparse_collate",
    "batched_coordinates",
    "fnv_hash_vec",
    "kaiming_normal_",
    "ravel_hash_vec",
    "sparse_collate",
    "sparse_quantize",
    "unique_coordinate_map",
]
__getattr__ = refusing(__name__)
