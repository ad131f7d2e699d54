"""What is stored beside a built-in model's weights, so that it can be used on new rows."""

from collections.abc import Mapping

import msgspec

from fedweave.data import Column, Schema
from fedweave.errors import FedweaveValueError
from fedweave.names import printable
from fedweave.tabular.features import Category, Classes, Features

VERSION = 1
KEY = "fedweave.task"


class _MetadataVersion(msgspec.Struct, frozen=True):
    version: int


class Stored(_MetadataVersion, frozen=True, forbid_unknown_fields=True):
    schema: Schema
    features: Features
    hidden: tuple[int, ...]

    def __post_init__(self) -> None:
        used = {each.column for each in (*self.features.inputs, self.features.target)}
        if used != self.schema.columns.keys():
            raise ValueError("The schema has other columns than the features")


def metadata_of(schema: Schema, features: Features, hidden: tuple[int, ...]) -> dict[str, str]:
    """Of the schema it keeps the columns that are used, and the labels that training saw."""
    columns = {}
    for each in (*features.inputs, features.target):
        labels = each.labels if isinstance(each, Category | Classes) else ()
        column = schema.columns.get(each.column, Column())
        kind = column.kind or ("category" if labels else "number")
        labels = (getattr(each, "positive", ()) or labels) if kind == "category" else ()
        columns[each.column] = msgspec.structs.replace(column, kind=kind, labels=labels)
    stored = Stored(VERSION, Schema(columns, schema.header), features, hidden)
    return {KEY: msgspec.json.encode(stored).decode()}


def stored_in(metadata: Mapping[str, str], where: str) -> Stored | None:
    if KEY not in metadata:
        return None
    try:
        if (found := msgspec.json.decode(metadata[KEY], type=_MetadataVersion).version) != VERSION:
            raise FedweaveValueError(
                f"The features of {where} have version {found}, and this release reads {VERSION}. "
                "Upgrade Fedweave."
            )
        return msgspec.json.decode(metadata[KEY], type=Stored)
    except msgspec.DecodeError as error:
        message = f"The features of {where} are damaged: {printable(error)}."
        raise FedweaveValueError(message) from None
