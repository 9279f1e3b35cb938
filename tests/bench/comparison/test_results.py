import csv
import io
import re
import zipfile
from pathlib import Path

import pytest

from firesteel.bench.comparison.results import read_results
from firesteel.bench.comparison.sheet import ResultsError
from firesteel.bench.result_file import COLUMNS

FIXTURE = Path(__file__).with_name("results_1.csv")
TEXT = FIXTURE.read_text()
HEAD, BODY = TEXT.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "results.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_results(tmp_path / "results.csv")

    return read


def resaved(separator, mark=".", group="", **options):
    def spell(cell):
        figure = re.fullmatch(r"\d+\.\d{6}", cell)
        return f"{float(cell):,.6f}".translate({ord("."): mark, ord(","): group}) if figure else cell

    out = io.StringIO()
    csv.writer(out, delimiter=separator, **options).writerows(map(spell, row) for row in csv.reader(io.StringIO(TEXT)))
    return out.getvalue()


def test_the_first_format_is_still_read():
    rival, tiny, vision, broken = read_results(FIXTURE)
    assert (rival.engine, tiny.engine, tiny.failure) == ("inductor", "firesteel", None)
    assert (tiny.speedup, tiny.latency, tiny.eager_latency, tiny.interval) == (5, 0.004, 0.02, (0.0039, 0.0041))
    assert (vision.latency, vision.compile_time, vision.memory, vision.facts["batch_size"]) == (1250.5, 1.5, 0.8, "8")
    assert broken.failure == "fail_to_run: RuntimeError: one, two"


def test_bench_still_writes_the_columns_of_the_first_format():
    assert set(HEAD.split(",")) <= set(COLUMNS)


SAVED = {
    "semicolons": resaved(";"),
    "tabs": resaved("\t"),
    "quoted": resaved(",", quoting=csv.QUOTE_ALL),
    "decimal commas": resaved(";", ","),
    "quoted decimal commas": resaved(",", ","),
    "German thousands": resaved(";", ",", "."),
    "French thousands": resaved(";", ",", "\u202f"),
    "English thousands": resaved(",", ".", ","),
    "headers": HEAD.title().replace("_", " ").replace(",", " , ").replace("Abs Latency", "Abs Latency (ms)")
    + "\n"
    + BODY,
    "BOM": TEXT.encode("utf-8-sig"),
    "CR": TEXT.replace("\n", "\r"),
    "empty rows": TEXT.replace("\n", "\n\n,,,\n"),
    "title and note": f"Nightly run, by name\n\n{TEXT}Exported on Friday\n",
    "sep": "sep=;\n" + resaved(";", ","),
    "joined": TEXT + TEXT,
    "booleans": TEXT.replace("False", "FALSE"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_file_gives_the_same_results(read, form):
    assert read(SAVED[form]) == read_results(FIXTURE)


def test_pytorch_performance_rows(read):
    good, old, *failed = read(
        "dev,name,batch_size,speedup,abs_latency,compilation_latency,dynamo_peak_mem\n"
        "cpu,good,2,2.500000,4.000000,0,0\ncpu,old,2,1.234x p=0.00\n"
        "cpu,a,0,0.000000,0.000000,0,0\ncpu,b,0,0.0000\ncpu,c,0,infra_error\ncpu,d\n"
    )
    assert (good.eager_latency, good.compile_time, good.memory, good.failure) == (10, None, None, None)
    assert (old.speedup, old.latency) == (1.234, None)
    assert [result.failure for result in failed] == ["speedup is 0", "speedup is 0", "infra_error", "no result"]


def test_pytorch_accuracy_rows(read):
    results = read("dev,name,batch_size,accuracy,graph_breaks\ncpu,a,4,pass,0\ncpu,b,4,pass_due_to_skip\ncpu,c,0,OOM\n")
    assert [(result.accurate, result.failure) for result in results] == [(True, None), (True, None), (False, "OOM")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("name,speedup\na,2\n".encode("utf-16"), "not text in UTF-8"),
        ("name,speedup\ncafé,2\n".encode("cp1252"), "not text in UTF-8"),
        ("name,speedup\n", "no results"),
        ("a,1.5\nb,2\n", "no header"),
        ("name,dev\na,cpu\n", "none of the columns"),
        ("name,speedup,Speedup\na,1,2\n", "speedup appears twice"),
        ("name,speedup\na,1.5\na,1.6\n", "lines 2 and 3"),
        ("name,speedup\na,1,5\n", "line 2: 3 cells"),
        ("name,speedup\na,1.5.2\n", "line 2: speedup '1.5.2' is not a number"),
        ("name,speedup\na,#DIV/0!\n", "not a number"),
        ("name,speedup\na,1e999\n", "not a number"),
        ("name,abs_latency\na,-3\n", "negative"),
        ("name,speedup\n,2\n", "no name"),
        ('name,speedup\n"a,2\nb,3\n', "quote is never closed"),
        ('name,speedup\n"a,2\nb,3', "quote is never closed"),
        ("name;speedup\na;1,5\nb;1.5\n", "mixes decimal"),
        ("name;abs_latency\na;1,234\n", "thousands separator"),
    ],
)
def test_a_bad_file_names_its_cause(read, content, cause):
    with pytest.raises(ResultsError, match=cause):
        read(content)


def test_a_workbook_is_named_as_one(read):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as workbook:
        workbook.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(ResultsError, match="Save the sheet as CSV"):
        read(data.getvalue())


def test_an_accent_is_the_same_composed_or_not(read):
    assert read("name,speedup\ncafe\u0301,2\n")[0].name == "caf\u00e9"
