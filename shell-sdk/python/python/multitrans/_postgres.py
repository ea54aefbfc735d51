"""psycopg, as the driver through which the SDK runs PostgreSQL's two-phase commit."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

import psycopg
from psycopg import pq

from ._errors import StateError


class Transaction(Protocol):
    """What a connection needs to know of a `GlobalTransaction`."""

    is_open: bool


class Connection(psycopg.Connection[Any]):
    """Usable only inside the transaction that it was lent to, which it can't end itself."""

    lent_to: Transaction | None = None

    def commit(self) -> NoReturn:
        raise StateError("commit the global transaction, not one of its connections")

    def rollback(self) -> NoReturn:
        raise StateError("back out the global transaction, not one of its connections")

    def wait(self, *arguments: Any, **options: Any) -> Any:
        """Every statement passes through here. Outside a transaction it would commit alone."""
        if self.lent_to and (
            not self.lent_to.is_open or self.pgconn.transaction_status == pq.TransactionStatus.IDLE
        ):
            raise StateError("the global transaction of this connection has ended")
        return super().wait(*arguments, **options)


class Driver:
    _connection: Connection

    def lend_to(self, transaction: Transaction) -> Connection:
        self._connection.lent_to = transaction
        return self._connection

    def connect(self, connection: str) -> None:
        self.disconnect()
        self._connection = Connection.connect(connection, autocommit=True)

    def disconnect(self) -> None:
        if hasattr(self, "_connection"):
            self._connection.close()

    def query(self, sql: str) -> list[list[str | None]]:
        encoding = self._connection.info.encoding
        result = self._connection.pgconn.exec_(sql.encode(encoding))
        if result.status not in (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK):
            raise psycopg.errors.error_from_result(result, encoding)
        rows = (
            (result.get_value(row, column) for column in range(result.nfields))
            for row in range(result.ntuples)
        )
        return [
            [None if value is None else value.decode(encoding) for value in row] for row in rows
        ]
