"""What is stored beside a built-in model's weights, so that it can be used on new rows."""

from collections.abc import Mapping
from typing import Annotated

import msgspec

from fedweave.data import Column, Schema
from fedweave.errors import FedweaveValueError
from fedweave.names import printable
from fedweave.tabular.features import Category, Classes, Features
from fedweave.tabular.models.config import MOST_DEPTH

VERSION = 2  # which adds trees. Any other model is stored as 1, so that release 0.1.0 reads it.
KEY = "fedweave.task"


class _MetadataVersion(msgspec.Struct, frozen=True):
    version: int


class Stored(_MetadataVersion, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    schema: Schema
    features: Features
    hidden: tuple[int, ...]
    depth: Annotated[int, msgspec.Meta(ge=1, le=MOST_DEPTH)] | None = None  # of trees

    def __post_init__(self) -> None:
        used = {each.column for each in (*self.features.inputs, self.features.target)}
        if used != self.schema.columns.keys():
            raise ValueError("The schema has other columns than the features")
        if self.features.is_binned != bool(self.depth):
            raise ValueError("Trees, and no other model, read binned features")


def metadata_of(
    schema: Schema, features: Features, hidden: tuple[int, ...], depth: int | None = None
) -> dict[str, str]:
    """Of the schema it keeps the columns that are used, and the labels that training saw."""
    columns = {}
    for each in (*features.inputs, features.target):
        labels = each.labels if isinstance(each, Category | Classes) else ()
        column = schema.columns.get(each.column, Column())
        kind = column.kind or ("category" if labels else "number")
        labels = (getattr(each, "positive", ()) or labels) if kind == "category" else ()
        columns[each.column] = msgspec.structs.replace(column, kind=kind, labels=labels)
    stored = Stored(
        VERSION if depth else 1, Schema(columns, schema.header), features, hidden, depth
    )
    return {KEY: msgspec.json.encode(stored).decode()}


def stored_in(metadata: Mapping[str, str], where: str) -> Stored | None:
    if KEY not in metadata:
        return None
    try:
        found = msgspec.json.decode(metadata[KEY], type=_MetadataVersion).version
        if not 1 <= found <= VERSION:
            raise FedweaveValueError(
                f"The features of {where} have version {found}, and this release reads up to "
                f"{VERSION}. Upgrade Fedweave."
            )
        return msgspec.json.decode(metadata[KEY], type=Stored)
    except msgspec.DecodeError as error:
        message = f"The features of {where} are damaged: {printable(error)}."
        raise FedweaveValueError(message) from None
