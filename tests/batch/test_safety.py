"""Nothing is lost, replaced or scored twice."""

import os
import pty
import subprocess
import sys
import termios
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from batch.models import ROWS, as_csv, assert_ranked, many_rows, ranker, running_total

from unflow.batch import inputs
from unflow.cli import main

COMMAND = [sys.executable, "-m", "unflow", "predict"]


def test_folders_and_globs_are_read_in_order_without_clutter(predict):
    for number in (10, 2, 1):
        predict.file(f"data/day/{number}.csv", as_csv(many_rows(1, number)))
    for name in ("_SUCCESS", ".1.csv.crc", "Thumbs.db"):
        predict.file(f"data/day/{name}", "x")
    for given in ("data", "data/*/*", "data/**"):
        assert predict(ranker(), given, "--keep", "id")["id"] == ["r1", "r2", "r10"]
    assert "no files in data/*.tsv" in predict.fails(ranker(), "data/*.tsv")
    assert "named twice" in predict.fails(ranker(), "data", "data/day/1.csv")


def test_a_failed_run_leaves_the_earlier_output_and_nothing_else(predict):
    predict.file("out.csv", "earlier")
    predict.fails(
        ranker(), predict.file("a.csv", as_csv(many_rows(5000)) + "x,x,x,x,x"), "-o", "out.csv", "--overwrite"
    )
    assert (Path("out.csv").read_text(), sorted(os.listdir())) == ("earlier", ["a.csv", "out.csv"])


@pytest.mark.parametrize("option", ["-o", "--rejects"])
@pytest.mark.parametrize("target", ["data/a.csv", "./data/../data/a.csv", "soft.csv", "hard.csv"])
def test_an_input_is_never_replaced(predict, option, target):
    predict.file("data/a.csv", as_csv())
    os.symlink("data/a.csv", "soft.csv")
    os.link("data/a.csv", "hard.csv")
    assert "is also an input" in predict.fails(ranker(), "data", option, target)
    assert Path("data/a.csv").read_bytes() == as_csv().encode()


@pytest.mark.parametrize("option", ["-o", "--rejects"])
def test_an_existing_file_is_replaced_only_when_asked(predict, option):
    arguments = [ranker(), predict.file("a.csv", as_csv()), option, predict.file("mine.csv", "mine")]
    assert "mine.csv exists. Pass --overwrite" in predict.fails(*arguments)
    assert Path("mine.csv").read_text() == "mine"
    predict(*arguments, "--overwrite")
    assert Path("mine.csv").read_text().startswith('"')


def test_a_pipe_is_refused_as_the_output(predict):
    reading, writing = os.pipe()
    arguments = [predict.file("a.csv", as_csv()), "-o", f"/dev/fd/{writing}", "--output-format", "csv"]
    assert "not a regular file" in predict.fails(ranker(), *arguments)
    os.close(reading), os.close(writing)


def test_names_and_rejects_are_no_formulas_and_data_stays_as_it_is(predict):
    rows = "=id,city,item,price,count\n=1+1,a,b,1,1\n=2+2,a,b,wrong,1,too many\n"
    options = ["--keep", "=id", "--outputs", "next", "-o", "out.csv", "--rejects", "bad.csv"]
    predict(ranker(), predict.file("a.csv", rows), *options)
    assert Path("out.csv").read_text() == '"\'=id","next"\n"=1+1",2\n'
    assert "\"'=2+2,a,b" in Path("bad.csv").read_text()


def test_a_terminal_gets_no_control_character_from_cells_or_names(predict, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    file = predict.file("a.csv", "id,city,item,price,count\n\x1b[2J\x9b,a,b,1,1\n")
    assert main(["predict", str(ranker()), file, "--keep", "id", "--output-format", "csv"]) == 0
    assert '"\\x1b[2J\\x9b"' in predict.capsys.readouterr().out
    said = predict.fails(ranker(), predict.file("\x1b[2J\nunflow: b.csv", "city\n"))
    assert "\x1b" not in said and "\nunflow" not in said


def test_a_run_in_which_every_row_fails_is_an_error(predict):
    file = predict.file("a.csv", as_csv({**ROWS, "price": ["x"] * 6}))
    assert "every row fails" in predict.fails(ranker(), file, "-o", "out.csv", "--rejects", "bad.csv")


def test_a_killed_run_resumes_without_scoring_finished_files_again(predict):
    rows = many_rows(30)
    for number in range(3):
        predict.file(f"{number}.csv", as_csv({key: each[10 * number :][:10] for key, each in rows.items()}))
    last = Path("2.csv").rename("aside")
    os.mkfifo("2.csv")  # The run waits here.
    arguments = [str(ranker()), "0.csv", "1.csv", "2.csv", "-o", "out.parquet"]
    with subprocess.Popen([*COMMAND, *arguments]) as process:
        while len(list(Path().glob(".out.parquet.unflow/*.done"))) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        process.kill()
    assert not Path("out.parquet").exists()
    assert Path(".out.parquet.unflow").stat().st_mode & 0o077 == 0
    last.replace("2.csv")
    predict(*arguments)
    assert "2 parts taken from an earlier run" in predict.said
    assert_ranked(pq.read_table("out.parquet").to_pydict(), rows)
    assert sorted(os.listdir()) == ["0.csv", "1.csv", "2.csv", "out.parquet"]


@pytest.mark.parametrize("change", ["input", "option"])
def test_earlier_scores_are_not_used_after_a_change(predict, change):
    arguments = [
        ranker(),
        predict.file("a.csv", as_csv()),
        predict.file("b.csv", "wrong"),
        "-o",
        "out.parquet",
    ]
    predict.fails(*arguments)
    predict.file("b.csv", as_csv())
    first = {**ROWS, "count": ROWS["count"][::-1]} if change == "input" else ROWS
    if change == "input":
        predict.file("a.csv", as_csv(first))
    predict(*arguments, *["--keep", "id"] * (change == "option"))
    assert "earlier run" not in predict.said
    assert_ranked(pq.read_table("out.parquet").to_pydict(), {key: first[key] + ROWS[key] for key in ROWS})


def test_a_model_with_state_sees_every_row_in_order_also_after_a_failed_run(predict):
    files = [predict.file("a.csv", "x\n" + "1\n" * 500), predict.file("b.csv", "x\nwrong")]
    arguments = [running_total(), *files, "-o", "out.parquet", "--batch-size", 3, "--threads", 4]
    predict.fails(*arguments)
    predict.file("b.csv", "x\n1\n")
    predict(*arguments)
    assert pq.read_table("out.parquet")["total"].to_pylist() == list(range(1, 502))


def test_a_model_with_state_is_not_spread_over_ray(predict):
    assert "leave out --ray" in predict.fails(running_total(), predict.file("a.csv", "x\n1\n"), "--ray")


def test_a_parquet_file_in_parts_keeps_its_rows_and_their_numbers(predict, monkeypatch):
    monkeypatch.setattr(inputs, "_ROWS_PER_PART", 25)
    rows = many_rows(100)
    pq.write_table(pa.table({**rows, "price": [*rows["price"][:-1], None]}), "a.parquet", row_group_size=10)
    predict(ranker(), "a.parquet", "-o", "out.parquet", "--rejects", "bad.parquet")
    assert_ranked(pq.read_table("out.parquet").to_pydict(), many_rows(99))
    assert pq.read_table("bad.parquet")["row"].to_pylist() == [100]


def test_a_terminal_shows_progress(predict):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    subprocess.run(
        [*COMMAND, ranker(), predict.file("a.csv", as_csv()), "-o", "o.csv"], stderr=theirs, check=True
    )
    shown = b""
    while b"6 rows scored" not in shown:
        shown += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    assert b"%|" in shown


@pytest.mark.parametrize(
    ("module", "options", "extra"), [("pyarrow", [], "batch"), ("ray", ["--ray"], "ray")]
)
def test_a_missing_library_names_its_extra(module, options, extra):
    code = f"import sys; sys.modules[{module!r}] = None; import unflow.cli; unflow.cli.main()"
    result = subprocess.run([sys.executable, "-c", code, "predict", "m", "a", *options], capture_output=True)
    assert f"pip install '.[{extra}]'".encode() in result.stderr
