import json
import subprocess
import sys

import numpy as np
import pytest

from anytune.runs.report.plots import counting_axis, linear_axis, log_axis, smoothed, thinned
from tests.runs.reports import HOSTILE, SHOWN, Page, save_run, step

PLOTS = ("loss", "eval_loss", "grad_norm", "lr", "speed", "peak_bytes")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def page_of(command, tmp_path):
    def make(*args, **keys):
        outcome = command("report", save_run(tmp_path / "run", *args, **keys))
        assert (outcome.code, outcome.out) == (0, f"{tmp_path / 'run' / 'report.html'}\n")
        return Page(tmp_path / "run" / "report.html")

    return make


def test_figures_plots_and_marks(page_of):
    skipped = step(3, loss=None, grad_norm=None, skipped="the loss is not finite")
    steps = [step(1, loss=4.0), step(2, loss=3.0, eval_loss=1.0), skipped, step(4, loss=2.0, eval_loss=2.0)]
    summary = {"status": "failed", "reason": "It diverged.", "first_eval_loss": 3.0, "result_step": 2}
    page = page_of(steps, summary=summary, resumed_at=[2], plan={"precision": {"value": "fp32", "reason": "no bf16"}})
    assert page.points("loss") == [[(25, 0), (50, 50), (100, 100)]]
    assert page.points("eval_loss") == [[(0, 0), (50, 100), (100, 50)]]
    assert [x["cx"] for x in page.drawn("eval_loss", "result")] == ["50.0%"]
    for plot in PLOTS:
        assert [x["x1"] for kind in ("resume", "skip") for x in page.drawn(plot, kind)] == ["50.0%", "75.0%"]
    for text in (
        *("run failed", "It diverged.", "weights of step 2", "Skipped step 3: the loss is not finite."),
        *("Held-out loss 1.0000 from 3.0000 at step 2", "Speed 600 tokens/s", "3.00 GiB", "precision fp32 no bf16"),
        "lr 0.001 1 key left at the default rank 16",
    ):
        assert text in page.text


def test_one_step_is_a_dot(page_of):
    page = page_of([step(1, eval_loss=0.0, lr=0.0, peak_bytes=1)])
    assert [len(page.drawn(plot, "circle")) for plot in PLOTS] == [1] * 6


def test_a_long_run_is_small_and_keeps_its_spike(page_of, tmp_path):
    page = page_of(step(n, loss=1 + n % 7 / 10, grad_norm=1e30 if n == 12_345 else 1.0) for n in range(1, 20_001))
    (raw,) = page.points("grad_norm", "raw")
    assert [x for x, y in raw if y < 50] == [pytest.approx(61.72, abs=0.02)] and "log scale" in page.text
    assert "step 12,345" in page.text
    assert (tmp_path / "run" / "report.html").stat().st_size < 150_000


def test_thinning_and_smoothing_a_million_steps():
    steps = np.arange(1e6)
    values = np.ones_like(steps)
    values[[300_001, 700_003]] = 1e30, 0
    kept = dict(zip(*thinned(steps, values), strict=True))
    assert len(kept) <= 802 and (kept[300_001], kept[700_003], kept[0], kept[999_999]) == (1e30, 0, 1, 1)
    assert smoothed(values)[[0, 500_000, -1]].tolist() == [1, 1, 1]
    assert smoothed(steps)[500_000] == 500_000


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (linear_axis(0.93, 1.27), "0.9 1.0 1.1 1.2 1.3"),
        (linear_axis(0, 2e-4), "0 5e-5 1e-4 1.5e-4 2e-4"),
        (linear_axis(0, 14_000), "0 5k 10k 15k"),
        (linear_axis(0, 2, integers=True), "0 1 2"),
        (counting_axis(0, 1), "0 1"),
        (counting_axis(0, 51), "0 10 20 30 40 50"),
        (counting_axis(0, 10**6), "0 200k 400k 600k 800k 1,000k"),
        (log_axis(0.4, 25), "0.3 1 3 10 30"),
        (log_axis(0.4, 2e7), "0.1 10 1,000 1e5 1e7 1e9"),
    ],
)
def test_ticks_are_round(axis, labels):
    assert " ".join(label for _, label in axis.ticks) == labels


def test_a_run_that_is_under_way_or_was_killed(command, tmp_path):
    run = save_run(tmp_path / "run", [step(1), step(2, loss=9.0), step(2, loss=1.0)], summary=None)
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 3, "lo')
    assert command("report", run).err == ""
    page = Page(run / "report.html")
    assert "has not ended" in page.text and page.points("loss") == [[(50, 0), (100, 100)]]
    for name in ("metrics.jsonl", "recipe.yaml"):
        (run / name).unlink()
    outcome = command("report", run)
    assert outcome.code == 0 and "recipe.yaml" in outcome.err and "Steps 0" in Page(run / "report.html").text


def test_lines_that_cannot_be_read_are_counted(command, tmp_path):
    odd = [step(2, loss=float("nan"), lr="fast", tokens=[1], seconds=0, grad_norm=10**400), [], {"step": "3"}]
    run = save_run(tmp_path / "run", [step(1), *odd])
    assert "2 lines" in command("report", run).err
    page = Page(run / "report.html")
    assert "2 lines" in page.text and [len(page.points(plot)[0]) for plot in ("loss", "lr", "speed")] == [1, 1, 1]


def test_runs_share_plots_and_show_how_they_differ(command, tmp_path):
    first = save_run(tmp_path / "a" / "run", 2, "lr: 0.1\nrank: 8\nout: a", data={"fingerprint": "1"})
    second = save_run(tmp_path / "b" / "run", 4, "lr: 0.2\nrank: 8\nout: b", data={"fingerprint": "2"})
    assert command("report", first, second, first).out == "report.html\n"
    page = Page(tmp_path / "report.html")
    assert [line[-1][0] for line in page.points("loss")] == [50, 100] and not (first / "report.html").exists()
    assert "Key a/run b/run lr 0.1 0.2 Each run" in page.text and "different tokens" in page.text


def test_runs_that_held_out_other_rows_are_not_compared_in_silence(command, tmp_path):
    runs = [save_run(tmp_path / x, identity={"fingerprints": {"eval_data": x[0]}}) for x in ("a1", "a2", "b")]
    for pair, is_told in ((runs[:2], False), (runs[1:], True)):
        command("report", *pair)
        assert ("held out different tokens" in Page(tmp_path / "report.html").text) == is_told


def test_the_result_may_have_been_measured_in_a_skipped_step(page_of):
    skipped = step(2, loss=None, grad_norm=None, skipped="its loss is not finite", eval_loss=1.0)
    page = page_of([step(1), skipped, step(3, eval_loss=2.0)], summary={"result_step": 1})
    assert "Held-out loss 1.0000" in page.text and len(page.drawn("eval_loss", "result")) == 1


def test_only_a_report_is_replaced(command, tmp_path):
    first, second = save_run(tmp_path / "a"), save_run(tmp_path / "b")
    assert [command("report", *runs).code for runs in [(first,), (first, second)] * 2] == [0] * 4
    (tmp_path / "report.html").write_bytes(b"mine")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    for out, cause in (
        ((), "not a report"),
        (("--out", first / "report.html"), "report of the run"),
        (("--out", first / "run.json"), "not a report"),
        (("--out", first), "not a report"),
        (("--out", tmp_path / "no" / "such.html"), "cannot be written"),
    ):
        outcome = command("report", first, second, *out)
        assert outcome.code == 2 and cause in outcome.err
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (None, "is not a run"),
        ('{"format_version": 1, "summ', "is damaged"),
        ('{"format_version": 1, "summary": {"seconds": "long"}}', "damaged at summary.seconds"),
        ('{"format_version": 99, "summary": 5}', "newer anytune"),
    ],
)
def test_what_is_no_run_is_refused(command, tmp_path, record, cause):
    if record:
        (tmp_path / "run.json").write_text(record, encoding="ascii")
    outcome = command("report", tmp_path)
    assert outcome.code == 2 and cause in outcome.err and outcome.err.count("\n") == 1
    assert not (tmp_path / "report.html").exists()


def test_every_text_stays_text(command, tmp_path):
    text = HOSTILE + "\ud800"
    answer = {"text": text, "finished": False}
    audit = {"remarks": [text], "listings": [{"heading": text, "rows": 2, "first": [text]}]}
    record = {
        "summary": {"status": text, "reason": text},
        "versions": {text: text},
        "base": {"model": text, "quantize": text},
        "plan": {text: {"value": text, "reason": text}},
        "data": {"rows": 1, "shapes": {text: 1}},
        "template": {"name": text, "stop": [text]},
        "audit": audit | {"example": {"origin": text, "pieces": [{"trained": True, "text": text}]}},
        "samples": [{"origin": text, "prompt": text, "expected": text, "before": answer, "after": answer}],
    }
    recipe = f"? {json.dumps(text)}\n: {json.dumps(text)}"
    run = save_run(tmp_path / "a&lt;\u202e", [step(1, skipped=text)], recipe, **record)
    assert "\u202e" not in command("report", run).out
    assert command("report", run, save_run(tmp_path / "other")).code == 0
    for page in (Page(run / "report.html"), Page(tmp_path / "report.html")):
        assert page.text.count(SHOWN + "\\ud800") >= 25 and "a&lt;\\u202e" in page.text
        assert not {x["tag"] for x in page.elements} & {"script", "img"} and not set(page.text) & {"\x1b", "\u202e"}
        assert not any(name in ("src", "href") or name.startswith("on") for x in page.elements for name in x)


def test_a_report_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from anytune.cli import main; main()"
    subprocess.run([sys.executable, "-c", code, "report", save_run(tmp_path / "run")], check=True)
    assert (tmp_path / "run" / "report.html").exists()
