"""Logs and dumps of real PyTorch on the simulator."""

import pytest
import untraced

RIGHT = {"logs": 37, "dumps": 17, "both": 43}


def test_no_stored_job_gets_a_wrong_verdict(tmp_path):
    untraced.unpack(tmp_path)
    grades = untraced.grades(tmp_path)
    assert len(grades) == len(untraced.JOBS) * len(untraced.RELEASES) * len(untraced.VIEWS)
    assert not {key for key, grade in grades.items() if grade.startswith("wrong")}
    for view, least in RIGHT.items():
        assert sum(grade == "right" for key, grade in grades.items() if key[2] == view) >= least


@pytest.mark.large
@pytest.mark.parametrize("release", ["2.16", pytest.param("2.10", marks=pytest.mark.matrix)])
def test_a_fresh_job(tmp_path, release):
    untraced.run(release, "raises", tmp_path / "job")
    assert untraced.grade(untraced.JOBS["raises"], untraced.report(tmp_path / "job", "logs")) == "right"
