"""Reads the result of a SQL query. It can write nothing, and no message shows a password."""

import os
import re
import sqlite3
from pathlib import Path
from typing import Any

from fedweave import extras
from fedweave.data.tables.blocks import Begin, Blocks, Outline, typed_blocks
from fedweave.errors import FedweaveError, FedweaveValueError
from fedweave.names import printable, tidy

PASSWORD = "FEDWEAVE_DB_PASSWORD"


def is_url(source: Any) -> bool:
    return isinstance(source, str) and bool(re.match(r"[\w+]{2,}://", source))


def holds_password(url: str) -> bool:
    return bool(re.search(r"://[^/:]*:.*@|(pass(word|wd)?|pwd|secret|token)(=|%3d)", url, re.I))


def read(source: Any, query: str, begin: Begin) -> Blocks:
    sql, where, url = extras.require("sqlalchemy", "Reading a database"), "the database", None
    try:
        url = sql.make_url(source if is_url(source) else "sqlite://")
        url = url if is_url(source) else url.set(database=str(source))
        if url.host and "@" in f"{url.host}{url.database}":  # Part of a password would show there.
            raise ValueError("write an @ in the password as %40")
        where = printable(f"{url.drivername}://{url.host or ''}/{url.database or ''}")
        with _engine(sql, url).connect() as connection:
            if url.get_backend_name() != "sqlite":
                connection.exec_driver_sql("SET TRANSACTION READ ONLY")
            # A cursor at the server takes one SELECT, so the query cannot end the transaction.
            options = {"stream_results": True, "no_parameters": True}
            with connection.exec_driver_sql(query, execution_options=options) as result:
                begin(Outline(f"The query of {where}", list(map(tidy, result.keys()))))
                yield from typed_blocks(enumerate(result, 1))
    except FedweaveError:
        raise
    except (sql.exc.SQLAlchemyError, ImportError, ValueError) as error:
        reason = str(getattr(error, "orig", error)) if url else "its URL is not valid"
        for secret in filter(None, [url and url.password, os.environ.get(PASSWORD)]):
            reason = reason.replace(secret, "***")
        reason = printable(reason.partition("\n")[0]).rstrip(".")
        fix = f" The password is read from {PASSWORD}." * ("password" in reason)
        raise FedweaveValueError(f"Cannot query {where}, read-only: {reason}.{fix}") from None


def _engine(sql: Any, url: Any) -> Any:
    if url.get_backend_name() == "sqlite":
        address = Path(url.database or "").expanduser().absolute().as_uri()

        def connect() -> sqlite3.Connection:
            connection = sqlite3.connect(f"{address}?mode=ro", uri=True)
            # The mode alone would let ATTACH and VACUUM INTO write other files.
            connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            return connection

        return sql.create_engine("sqlite://", creator=connect, poolclass=sql.NullPool)
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    url = url.set(password=url.password or os.environ.get(PASSWORD))
    return sql.create_engine(url, poolclass=sql.NullPool)
