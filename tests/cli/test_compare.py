import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner

from firesteel.cli import main

TIMES = "name,abs_latency,eager_latency,latency_low,latency_high,eager_latency_low,eager_latency_high\n"
COSTS = "name,abs_latency,eager_latency,compilation_latency,dynamo_peak_mem,eager_peak_mem\n"
ENGINES = "name,engine,abs_latency\na,firesteel,5\na,inductor,10\n"
HOSTILE = "<script>x</script> | `a` *b* [c](d) \x1b[31m"


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare(old, new, *options):
        Path("old.csv").write_text(old)
        Path("new.csv").write_text(new)
        return CliRunner().invoke(main, ["compare", "old.csv", "new.csv", *options], catch_exceptions=False, color=True)

    return compare


def verdicts(result):
    return {model["label"]: model["verdict"] for model in json.loads(result.stdout)["models"]}


@pytest.mark.parametrize(
    ("head", "old", "new", "verdict"),
    [
        (TIMES, "0.020,0.060", "0.024,0.060", "regression"),
        (TIMES, "10,20", "11,20", "steady"),
        (TIMES, "10,20", "11.2,20.6", "regression"),
        (TIMES, "10,20", "13,26", "slower machine"),
        (TIMES, "10,20", "16,26", "regression"),
        (TIMES, "10,20,9,11,17,23", "16,26,14,18,23,29", "slower machine"),
        (TIMES, "10,20", "7,14", "faster machine"),
        (TIMES, "10,20", "7,20", "improvement"),
        (TIMES, "10,20", "10,14", "eager faster"),
        (TIMES, "10,20,8,12", "12,20,11,14", "noise"),
        (TIMES, "10,20,9.9,10.1", "12,20,11,14", "regression"),
        (COSTS, "10,20,2,1,1", "10,20,4,1,1", "slower compile"),
        (COSTS, "10,20,0.1,1,1", "10,20,0.3,1,1", "steady"),
        (COSTS, "10,20,2,1,1", "20,40,4,1,1", "slower machine"),
        (COSTS, "10,20,2,1,1", "10,20,2,1.3,1", "regression"),
        (COSTS, "10,20,2,1,1", "10,20,2,1.3,1.3", "steady"),
        ("name,speedup\n", "2", "1.5", "regression"),
        ("name,abs_latency\n", "2", "2.5", "regression"),
        ("name,compression_ratio\n", "1", "0.5", "regression"),
        ("name,speedup,abs_latency\n", "2,10", "2,15", "slower machine"),
        ("name,speedup,abs_latency,batch_size\n", "2,10,1", "2,20,2", "other settings"),
        ("name,speedup\n", "2", "0", "newly failing"),
        ("name,speedup\n", "0", "2", "fixed"),
        ("name,accuracy\n", "pass", "pass", "steady"),
        ("name,speedup,accuracy\n", "2,pass", "3,fail_accuracy", "newly failing"),
    ],
)
def test_verdict_and_exit_status(compare, head, old, new, verdict):
    result = compare(f"{head}a,{old}\n", f"{head}a,{new}\n", "--json")
    assert verdicts(result) == {"a": verdict}
    assert result.exit_code == (verdict in ("regression", "newly failing"))


def test_the_table_has_all_five_ratios_and_the_threshold_decides(compare):
    files = f"{COSTS}a,10,20,2,1,1\n", f"{COSTS}a,12,21,1,0.9,1\n"
    result = compare(*files)
    assert result.stdout.splitlines()[1].split()[:7] == ["a", "0.88", "1.05", "1.20", "0.50", "0.90", "regression"]
    assert (result.exit_code, compare(*files, "--threshold", "25%").exit_code) == (1, 0)


def test_compile_time_fails_only_past_its_own_threshold(compare):
    files = f"{COSTS}a,10,20,2,1,1\n", f"{COSTS}a,10,20,4,1,1\n"
    assert [compare(*files, "--compile-threshold", limit).exit_code for limit in ("50%", "150%")] == [1, 0]


def test_missing_models_are_listed_and_fail_on_request(compare):
    files = "name,speedup\na,2\nb,2\n", "name,speedup\na,2\nc,2\n"
    assert verdicts(compare(*files, "--json")) == {"a": "steady", "b": "missing", "c": "added"}
    assert (compare(*files).exit_code, compare(*files, "--fail-on-missing").exit_code) == (0, 1)


def test_rows_pair_by_the_settings_that_tell_them_apart(compare):
    head = "name,batch_size,speedup\n"
    result = compare(f"{head}a,1,2\na,8,4\n", f"{head}a,8,4\na,1,1\n", "--json")
    assert verdicts(result) == {"a (batch_size 1)": "regression", "a (batch_size 8)": "steady"}


def test_a_file_without_engines_pairs_with_the_chosen_one(compare):
    pytorch = "name,abs_latency\na,10\n"
    assert verdicts(compare(pytorch, ENGINES, "--json", "--engine", "inductor")) == {"a": "steady"}
    assert verdicts(compare(pytorch, ENGINES.removesuffix("a,inductor,10\n"), "--json")) == {"a": "improvement"}


def test_each_engine_is_judged_apart(compare):
    result = compare(ENGINES, ENGINES.replace("10", "20"), "--json")
    assert verdicts(result) == {"a (firesteel)": "steady", "a (inductor)": "regression"}


@pytest.mark.parametrize(("column", "old", "new"), [("cpu", "A", "B"), ("threads", "2", "8"), ("dtype", "f32", "f16")])
def test_other_hardware_or_settings_give_a_warning(compare, column, old, new):
    result = compare(f"name,speedup,{column}\na,2,{old}\n", f"name,speedup,{column}\na,2,{new}\n")
    assert f"{column} differs in 1 of 1 rows ({old} before, {new} now)" in result.stderr


@pytest.mark.parametrize(
    ("old", "new", "options", "cause"),
    [
        ("name,speedup\na,2\n", "name,speedup\nb,2\n", [], "no model in common"),
        ("name,speedup\na,2\n", "name,abs_latency\na,2\n", [], "no measure in common"),
        ("name,speedup\na,2\n", "name,accuracy\na,pass\n", [], "no measure in common"),
        ("name,speedup\na,0\n", "name,speedup\na,0\n", [], "fails in both"),
        ("name,speedup\na,2\n", "name,threads,speedup\na,1,2\na,2,3\n", [], "for each threads"),
        ("name,abs_latency\na,2\n", ENGINES, [], "--engine"),
        (ENGINES, ENGINES, ["--engine", "tvm"], "no engine tvm"),
        (ENGINES, ENGINES, ["--threshold", "0.1"], "0.1% or 10%"),
        (ENGINES, ENGINES, ["--threshold", "nan"], "not a percentage"),
        (ENGINES, ENGINES, ["--html", "new.csv"], "overwrite"),
        (ENGINES, ENGINES, ["--html", "no/such.html"], "Cannot write"),
    ],
)
def test_bad_input_is_one_line_and_never_steady(compare, old, new, options, cause):
    result = compare(old, new, *options)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.addresses, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_names_stay_text_and_the_report_stands_alone(compare):
    from markdown_it import MarkdownIt

    old, new = (f"name,speedup,abs_latency,cpu\n{HOSTILE},{row}{HOSTILE}\n" for row in ("2,10,A", "1,20,B"))
    shown = HOSTILE.replace("\x1b", "\\x1b")
    terminal = compare(old, new, "--html", "report.html").output
    assert shown in terminal and "\x1b" not in terminal
    report = Page(Path("report.html").read_text())
    assert shown in report.texts and "script" not in report.tags
    assert (report.tags.count("svg"), report.addresses) == (2, ["data:,"])
    comment = Page(MarkdownIt().enable("table").render(compare(old, new, "--markdown").stdout))
    assert shown in comment.texts and "regression" in comment.texts
    assert not {"script", "em", "a"}.intersection(comment.tags)
