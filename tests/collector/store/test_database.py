from concurrent.futures import ThreadPoolExecutor

from tailgauge.store import turns
from tailgauge.store.database import lock
from tests.support.programs import eventually


def backend_of(database):
    with database.transaction() as connection:
        return connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()


def test_a_connection_is_kept_until_the_server_ends_it(database, sql):
    first = backend_of(database)
    assert backend_of(database) == first

    sql(f"SELECT pg_terminate_backend({first}, 60000)")

    assert backend_of(database) != first


def test_a_snapshot_leaves_no_isolation_behind(database):
    for begin, level in ((database.snapshot, "repeatable read"), (database.transaction, "read committed")):
        with begin() as connection:
            assert connection.exec_driver_sql("SHOW transaction_isolation").scalar() == level


def test_a_thread_has_its_turn_except_while_it_waits_for_the_database(database, sql):
    def wait_for_the_lock():
        with turns.taking_turns(), database.transaction() as connection:
            lock(connection, "test")
            return turns._turn.locked()

    with ThreadPoolExecutor() as threads, database.transaction() as connection:
        lock(connection, "test")
        waiting = threads.submit(wait_for_the_lock)
        eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        assert not turns._turn.locked()

    assert waiting.result() and not turns._turn.locked()
