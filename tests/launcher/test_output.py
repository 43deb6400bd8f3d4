import fcntl
import os
import pty
import select
import struct
import termios

from support.jobs import eventually

PRELUDE = """\
import os, sys, time
rank = int(os.environ["RANK"])
def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
BOTH_STREAMS = "print('out', rank); print('err', rank, file=sys.stderr)"


def test_lines_stay_whole(jobs):
    source = """
        for size in [1, 100_000] * 5:
            sys.stdout.write(str(rank) * size)
            time.sleep(0.01)
            sys.stdout.write(str(rank) * size + "\\n")
        sys.stdout.write(str(rank))
    """
    job = jobs.launch(3, source, prelude=PRELUDE)
    assert job.status == 0
    expected = [digit * size for digit in "012" for size in [1] + [2] * 5 + [200_000] * 5]
    assert sorted(job.out.splitlines()) == expected


def test_a_prefix_and_a_filter(jobs):
    job = jobs.launch(3, BOTH_STREAMS, "--prefix", "--show_ranks", "0,2", prelude=PRELUDE)
    assert job.status == 0
    assert sorted(job.out.splitlines()) == ["[rank 0] out 0", "[rank 2] out 2"]
    assert sorted(job.err.splitlines()) == ["[rank 0] err 0", "[rank 2] err 2"]


def test_a_report_on_a_hidden_rank_is_shown_and_logged(jobs):
    job = jobs.launch(2, "1 / (1 - rank)", "--show_ranks", 0, "--redirect_stdout_and_stderr")
    assert job.status == 1
    assert job.err.startswith("plait: rank 1 raised ZeroDivisionError")
    assert (jobs.folder / "log/local_rank_1/stderr").read_text() == job.err


def test_the_log_folder_instead_or_as_well(jobs):
    for flag, shown in ("--redirect_stdout_and_stderr", []), ("--tee", ["out 0", "out 1"]):
        job = jobs.launch(2, BOTH_STREAMS, flag, "--logdir", "deep/logs", prelude=PRELUDE)
        assert job.status == 0
        assert sorted(job.out.splitlines()) == shown
        for rank in range(2):
            folder = jobs.folder / f"deep/logs/local_rank_{rank}"
            assert (folder / "stdout").read_text() == f"out {rank}\n"
            assert (folder / "stderr").read_text() == f"err {rank}\n"


def test_a_progress_bar_is_passed_on_at_once_and_a_line_starts_below_it(jobs):
    source = """
        if rank == 0:
            sys.stdout.write("\\r10%")
            await_file("second")
            sys.stdout.write("\\r100%\\n")
        else:
            await_file("first")
            print("news")
    """
    job = jobs.launch(2, source, "--prefix", prelude=PRELUDE)
    eventually(lambda: "10%" in job.out)
    (jobs.folder / "first").touch()
    eventually(lambda: "news" in job.out)
    (jobs.folder / "second").touch()
    assert job.status == 0
    assert job.out == "\r[rank 0] 10%\n[rank 1] news\n\r[rank 0] 100%\n"


def test_ranks_see_a_terminal_and_can_prompt_on_it(jobs):
    source = """
        print(sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns)
        print("hello", input("name? "))
    """
    keyboard, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 93, 0, 0))
    job = jobs.launch(1, source, prelude=PRELUDE, stdin=terminal, stdout=terminal, stderr=terminal)
    screen = bytearray()

    def shows(text):
        if select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return text in screen

    eventually(lambda: shows(b"name? "))
    os.write(keyboard, b"Ada\n")
    eventually(lambda: shows(b"hello Ada\r\n"))
    assert job.status == 0
    assert screen.startswith(b"True True 93\r\n")
    os.close(keyboard)
    os.close(terminal)
