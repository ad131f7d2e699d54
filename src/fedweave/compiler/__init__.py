"""A computation as an object: to inspect, to cut up, to save, and to run without its Python."""

from fedweave.compiler.forms.halves import join_split, split_by_intrinsics
from fedweave.compiler.forms.map_reduce import MapReduceForm
from fedweave.compiler.forms.mergeable import MergeableForm
from fedweave.compiler.forms.one_merge import to_mergeable_form
from fedweave.compiler.forms.one_phase import to_map_reduce_form
from fedweave.compiler.simplifier import called_intrinsics, fuse, to_call_dominant
from fedweave.compiler.storage.encoding import decode_value, encode_value
from fedweave.compiler.storage.files import content_hash

__all__ = [
    "MapReduceForm",
    "MergeableForm",
    "called_intrinsics",
    "content_hash",
    "decode_value",
    "encode_value",
    "fuse",
    "join_split",
    "split_by_intrinsics",
    "to_call_dominant",
    "to_map_reduce_form",
    "to_mergeable_form",
]
