import fcntl
import gzip
import os
import pty
import select
import struct
import subprocess
import termios
from functools import partial
from unicodedata import normalize

import pytest

from fairseq_moe import Translator
from tests.support.commands import BIN, refusal, tool

LINES = ["the dog sleeps", "", "The cat sleeps. The dog eats!", " \t\u200b", "the café\u2028sleeps"]
TEXT = "".join(f"{line}\n" for line in LINES)


@pytest.fixture(scope="module")
def expected(multilingual):
    lines = Translator(multilingual).translate(LINES, target_lang="fr")
    assert [bool(line) for line in lines] == [True, False, True, False, True]
    return "".join(f"{line}\n" for line in lines)


def set_window(lines):
    from fairseq_moe.tools import translate

    translate.WINDOW_LINES = lines


def test_standard_input_in_any_windows(multilingual, expected):
    result = tool(f"translate {multilingual} -t fr", stdin=TEXT * 3, prepare=partial(set_window, 2))
    assert result.output == expected * 3
    assert tool(f"translate {multilingual} -t fr").output == ""
    assert tool(f"translate {multilingual} -t fr --no-split", stdin=TEXT).output != expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("mac", normalize("NFD", TEXT.replace("\n", "\r")).encode()),
        ("unended.gz", gzip.compress(TEXT.rstrip().encode(), mtime=0)),
    ],
)
def test_files_as_people_save_them(multilingual, expected, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    tool(f"translate {multilingual} -t fr --input {tmp_path / name} --output {tmp_path}/o.gz")
    assert gzip.decompress((tmp_path / "o.gz").read_bytes()) == expected.encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\n" + b"b" * 1_000_001, "line 2 of {} has more than 1,000,000 characters"),
        ("a\ncafé".encode("latin-1"), "line 2 of {} is not UTF-8"),
        ("a".encode("utf-16"), "line 1 of {} is not UTF-8"),
    ],
    ids=["long", "latin-1", "utf-16"],
)
def test_bad_text_is_refused_and_nothing_is_written(multilingual, tmp_path, content, message):
    (path := tmp_path / "in").write_bytes(content)
    flags = f"translate {multilingual} -t fr --input {path} --output"
    assert message.format(path) in refusal(flags, tmp_path / "out")
    assert "is an input" in refusal(flags.replace("-t fr", "--force"), path)


@pytest.mark.parametrize(
    ("terminal", "flags"), [(False, []), (True, []), (False, ["--input", "/dev/stdin"])]
)
def test_each_line_is_answered_at_once(multilingual, expected, terminal, flags):
    ours, theirs = pty.openpty() if terminal else os.pipe()[::-1]
    command = [BIN / "fairseq-moe", "translate", multilingual, "-t", "fr", *flags]
    with subprocess.Popen(command, stdin=theirs, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            for line, answer in zip(LINES, expected.splitlines(True), strict=True):
                os.write(ours, f"{line}\n".encode())
                assert select.select([process.stdout], [], [], 120)[0]
                assert process.stdout.readline().decode() == answer
        finally:
            process.kill()
            os.close(ours), os.close(theirs)


def test_a_pipe_s_lines_before_a_bad_one_are_answered(multilingual, expected):
    command = [BIN / "fairseq-moe", "translate", multilingual, "-t", "fr"]
    result = subprocess.run(command, input=TEXT.encode() + b"\xe9\n", capture_output=True)
    assert result.stdout.decode() == expected and result.returncode == 1
    assert b"line 6 of standard input is not UTF-8" in result.stderr


def test_a_terminal_shows_progress(multilingual, tmp_path):
    (tmp_path / "in").write_text(TEXT)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    command = [
        BIN / "fairseq-moe",
        "translate",
        multilingual,
        "-t",
        "fr",
        "--input",
        tmp_path / "in",
    ]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
    assert b"5/5" in os.read(ours, 4096)
    os.close(ours), os.close(theirs)
