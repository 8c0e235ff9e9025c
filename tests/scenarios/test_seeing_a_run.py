"""A real run on data that looks like markup and terminal commands."""

import json
import shutil

import pytest

from tests import tiny
from tests.runs.reports import HOSTILE, SHOWN, Page


@pytest.fixture
def trained(command, recipe, model_folder, tmp_path):
    rows = [{"prompt": f"{word} {HOSTILE}", "completion": HOSTILE, HOSTILE: 1} for word in tiny.WORDS[:4]]
    rows += [{"prompt": "the " * 700, "completion": "ship"}]
    keys = {"data": tiny.write_jsonl(tmp_path / "[red]&lt;\u202e.jsonl", rows), "out": tmp_path / "&lt;run\u202e"}
    keys |= {"model": model_folder(max_position_embeddings=600), "system": HOSTILE, "batch_size": 1, "max_length": 600}
    outcome = command("train", **recipe | keys | {"eval_split": 0.25, "samples": 1, "log_to": "tensorboard"})
    assert outcome.code == 0, outcome.err
    return keys["out"], outcome


def test_the_terminal_the_page_and_tensorboard_tell_of_it(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, outcome = trained
    assert not set(outcome.out + outcome.err) & {"\x1b", "\u202e"} and "[red]&lt;\\u202e.jsonl" in outcome.err
    page, record = Page(run / "report.html"), json.loads((run / "run.json").read_bytes())
    (sample,), audit = record["samples"], record["audit"]
    assert sample["held_out"] and sample["before"] and f"Expected {SHOWN}" in page.text
    assert [piece["text"] for piece in audit["example"]["pieces"] if piece["trained"]] == [HOSTILE + "<|end|>"]
    assert sum(rows for _, _, rows in audit["histogram"]) == record["data"]["rows"] == 3
    assert "Columns not used" in page.text and "1 row dropped" in page.text and "line 5: max_length 600" in page.text
    assert [x for x, _ in page.points("eval_loss")[0]] == [0, 100]
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [x.value for x in logged] == pytest.approx([x["loss"] for x in tiny.read_jsonl(run / "metrics.jsonl")])


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (360, "dark")])
def test_it_renders_in_chromium_with_no_network(trained, width, scheme):
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        pytest.skip("no Chromium is on PATH")
    address, requests, complaints = (trained[0] / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": width, "height": 900}, color_scheme=scheme, offline=True)
        page.route(lambda url: not url.startswith("file:"), lambda route: route.abort())
        page.on("request", lambda request: requests.append(request.url))
        # Whatever the page's policy blocks is reported here, its own style sheet included.
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address)
        assert len(requests) == 1 and requests[0].startswith("file:") and complaints == []
        assert page.title() == "&lt;run\\u202e · anytune" and page.locator("script, img").count() == 0
        assert page.locator("main").inner_text().count(SHOWN) >= 5
        plots = page.locator(".plots figure > svg").all()
        assert len(plots) == 6 and page.evaluate("document.documentElement.scrollWidth") == width
        for plot in plots:
            box, curve = plot.bounding_box(), plot.locator(".curve").bounding_box()
            assert box["width"] > 200 and box["height"] > 100 and curve["width"] > box["width"] / 2
        # Even a script that got into the page would not run.
        with pytest.raises(Exception, match="Content Security Policy"):
            page.add_script_tag(content="document.title = 'ran'")
        assert page.title() != "ran"
