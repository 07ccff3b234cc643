"""`sync --watch` while its policy file is edited."""

import time

from milepost.cli import policy_watch
from milepost.repository import deletion

LAST = {"last": 1}


def test_a_watch_follows_edits_and_deletes_nothing_while_the_file_is_broken(run, monkeypatch):
    def steps():
        run.save(2)
        run.policy(far={"last": 2})
        yield
        assert run.steps("far") == [1, 2]
        run.save(3)
        run.file.write_text("spec: [")
        yield
        assert run.steps("far") == [1, 2, 3]
        run.policy(far=LAST)
        yield
        assert run.steps("far") == [3]
        raise KeyboardInterrupt

    run.policy(far=LAST)
    run.save(1)
    edits, sleep = steps(), time.sleep
    monkeypatch.setattr(policy_watch, "QUIET_SECONDS", 0)
    monkeypatch.setattr(time, "sleep", lambda seconds: next(edits) if seconds == 10 else sleep(seconds))
    result = run.attempt("sync", "--watch")
    assert "none is deleted" in result.err and next(edits, "ended") == "ended"


def test_an_edit_stops_the_deletions_of_a_pass_that_is_under_way(run, monkeypatch):
    def edit_once(*call, **options):
        run.policy(far=None)
        return delete(*call, **options)

    def stop(seconds):
        if seconds == 10:
            raise KeyboardInterrupt

    run.policy(far=None)
    run.save(1, 2, 3, 4)
    run.sync()
    run.policy(far=LAST)
    delete = deletion.delete
    monkeypatch.setattr(deletion, "delete", edit_once)
    monkeypatch.setattr(time, "sleep", stop)
    run.attempt("sync", "--watch")
    assert run.steps("far") == [2, 3, 4]
