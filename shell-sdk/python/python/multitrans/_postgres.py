"""psycopg, as the driver through which the SDK runs PostgreSQL's two-phase commit."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

import psycopg
from psycopg import pq
from psycopg.rows import tuple_row

from ._errors import StateError


class Transaction(Protocol):
    """What a connection needs to know of a `GlobalTransaction`."""

    is_open: bool
    _error: BaseException | None


class Connection(psycopg.Connection[Any]):
    """Usable only inside the transaction that it was lent to, which it can't end itself."""

    lent_to: Transaction | None = None
    last_error: psycopg.Error | None = None

    def commit(self) -> NoReturn:
        raise StateError("commit the global transaction, not one of its connections")

    def rollback(self) -> NoReturn:
        raise StateError("back out the global transaction, not one of its connections")

    def restore_defaults(self) -> None:
        """Drops what the TP has set on the connection for an earlier caller."""
        self.row_factory = tuple_row
        self.cursor_factory = psycopg.Cursor
        self.server_cursor_factory = psycopg.ServerCursor
        # A statement that psycopg has prepared would outlive a change of its table.
        self.prepare_threshold = None
        self._adapters = None
        self._notice_handlers.clear()
        self._notify_handlers.clear()
        # Older versions of psycopg keep no notifications.
        if backlog := getattr(self, "_notifies_backlog", None):
            backlog.clear()

    def wait(self, *arguments: Any, **options: Any) -> Any:
        """Every statement passes through here. Outside a transaction it would commit alone."""
        if self.lent_to and (
            not self.lent_to.is_open or self.pgconn.transaction_status == pq.TransactionStatus.IDLE
        ):
            raise StateError("the global transaction of this connection has ended")
        try:
            return super().wait(*arguments, **options)
        except psycopg.Error as error:
            if error.sqlstate and not isinstance(error, psycopg.errors.InFailedSqlTransaction):
                self.last_error = error
            raise


class Driver:
    _connection: Connection

    def lend_to(self, transaction: Transaction) -> Connection:
        if self._connection.lent_to is not transaction:
            self._connection.restore_defaults()
            self._connection.lent_to = transaction
        return self._connection

    def connect(self, connection: str) -> None:
        self.disconnect()
        self._connection = Connection.connect(connection, autocommit=True)

    def disconnect(self) -> None:
        if hasattr(self, "_connection"):
            self._connection.close()

    def announced_pid(self) -> int:
        return self._connection.info.backend_pid

    def failure(self) -> psycopg.Error | None:
        """The error that has failed the transaction, unless the TP has recovered from it."""
        connection = self._connection
        if connection.pgconn.transaction_status != pq.TransactionStatus.INTRANS:
            return connection.last_error
        # `connection.transaction()` rolls back to its savepoint even if nobody handles the error.
        error = connection.lent_to._error if connection.lent_to else None
        seen = set()
        while error is not None and error is not connection.last_error and id(error) not in seen:
            seen.add(id(error))
            error = error.__cause__
        return connection.last_error if error is connection.last_error else None

    def forget_failure(self) -> None:
        self._connection.last_error = None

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
