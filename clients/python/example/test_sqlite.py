import contextlib
import itertools
import os
import random
import sqlite3

SYNCHRONOUS = os.environ.get("SYNCHRONOUS", "EXTRA")  # with OFF, this test fails


def test_commits_survive_power_cuts(disk_factory):
    disk = disk_factory(size="256M", fs="ext4")
    keys, committed = itertools.count(), set()
    for cycle in range(50):
        with contextlib.closing(sqlite3.connect(disk.mount / "db", isolation_level=None)) as db:
            db.execute(f"PRAGMA synchronous={SYNCHRONOUS}")
            db.execute("CREATE TABLE IF NOT EXISTS t (key)")
            assert committed <= {key for (key,) in db.execute("SELECT key FROM t")}, "a commit is lost"
            disk.power_cut(after=random.randint(1, 60), keep="random", seed=cycle)
            with contextlib.suppress(sqlite3.OperationalError):  # the power has gone
                for key in itertools.islice(keys, 10):
                    db.execute("INSERT INTO t VALUES (?)", (key,))
                    committed.add(key)
        disk.power_cycle()
    assert committed
