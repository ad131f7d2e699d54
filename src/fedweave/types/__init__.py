"""Types, their notation, assignability, and the Python values that they describe.

Users reach the public names through `fedweave` itself.
"""

from fedweave.types.assignability import field_path as field_path
from fedweave.types.assignability import leaf_paths as leaf_paths
from fedweave.types.assignability import require_assignable as require_assignable
from fedweave.types.classes import CLIENTS as CLIENTS
from fedweave.types.classes import SERVER as SERVER
from fedweave.types.classes import TEXT as TEXT
from fedweave.types.classes import AbstractType as AbstractType
from fedweave.types.classes import FederatedType as FederatedType
from fedweave.types.classes import FunctionType as FunctionType
from fedweave.types.classes import Placement as Placement
from fedweave.types.classes import PlacementType as PlacementType
from fedweave.types.classes import SequenceType as SequenceType
from fedweave.types.classes import StructType as StructType
from fedweave.types.classes import StructWithPythonType as StructWithPythonType
from fedweave.types.classes import TensorType as TensorType
from fedweave.types.classes import Type as Type
from fedweave.types.classes import at_clients as at_clients
from fedweave.types.classes import at_server as at_server
from fedweave.types.classes import is_static as is_static
from fedweave.types.classes import struct_of as struct_of
from fedweave.types.composites import COMPOSITES as COMPOSITES
from fedweave.types.composites import Ragged as Ragged
from fedweave.types.composites import Sparse as Sparse
from fedweave.types.containers import Struct as Struct
from fedweave.types.inference import infer_type as infer_type
from fedweave.types.inference import to_type as to_type
from fedweave.types.inference import transform_type as transform_type
from fedweave.types.values import Array as Array
from fedweave.types.values import Leaves as Leaves

__all__: list[str] = []
