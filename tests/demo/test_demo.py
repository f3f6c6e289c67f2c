import math

import pytest

from jaxfuse.__main__ import main
from jaxfuse.demo.comparison import disagreement
from jaxfuse.demo.text import read_corpus

TEXT = "Le café est prêt.\nIl fait beau.\n" * 40


@pytest.mark.slow
def test_trains_and_shows_a_gain_in_memory(capsys):
    main(["demo", "--steps", "2"])
    lines = capsys.readouterr().out.splitlines()
    row = lambda label: next(line for line in lines if line.startswith(label)).split()
    assert float(row("last loss")[-1]) < float(row("first loss")[-1])
    assert float(row("peak memory")[-1].removesuffix("x")) < 0.35
    assert "TileRows" in lines


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"a b", "too short"),
        (b"caf\xe9", "not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}[^\n]*$"):
        main(["demo", "--text", str(path)])


def test_bad_steps():
    with pytest.raises(SystemExit, match="--steps must be at least 1"):
        main(["demo", "--steps", "0"])


def test_text_as_people_save_it(tmp_path):
    clean, saved = tmp_path / "clean.txt", tmp_path / "saved.txt"
    clean.write_bytes(TEXT.encode())
    decomposed = TEXT.replace("é", "e\N{COMBINING ACUTE ACCENT}")
    saved.write_bytes(decomposed.replace("\n", "\r\n").encode("utf-8-sig"))
    assert list(read_corpus(saved).tokens) == list(read_corpus(clean).tokens)


def test_losses_that_differ_or_are_nan_disagree():
    assert disagreement([3.0, 2.0], [3.0, 2.00001]) is None
    assert "step 2" in disagreement([3.0, 2.0], [3.0, 2.01])
    assert "step 1" in disagreement([math.nan], [3.0])
