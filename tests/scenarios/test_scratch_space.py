"""The suite gives its disk space back: traces left by passing tests would fill a machine in a few runs."""

from harness import PYTHON, ROOT


def test_only_the_failures_of_the_last_run_keep_their_folders(host):
    suite = host.script(
        """
        import os

        def test_passes(tmp_path):
            (tmp_path / "passed.bin").touch()

        def test_fails(tmp_path):
            assert not list(tmp_path.parent.glob("*/passed.bin"))
            (tmp_path / f"failed-{os.environ['RUN']}.bin").touch()
            assert False
        """,
        name="test_two.py",
    )
    for run in ("first", "second"):
        command = [PYTHON, "-m", "pytest", "-c", ROOT / "tests/pytest.ini", "--confcutdir", host.folder, suite]
        host.run(*command, machine=None, preload=None, status=1, TMPDIR=host.folder, RUN=run)
    assert {path.name for path in host.folder.rglob("*.bin")} == {"failed-second.bin"}
