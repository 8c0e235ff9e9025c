"""The server's page, in Chromium."""

import base64
import shutil

import pytest

from anytune.images.files import as_png
from anytune.inference.engine import scheduler
from tests import seeing
from tests.runs.reports import HOSTILE

pytestmark = pytest.mark.slow


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("no Chromium is on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.mark.parametrize(("width", "key"), [(1280, None), (360, "secret")])
def test_by_keyboard_alone_each_model_answers_and_its_text_stays_text(
    serving, models, browser, monkeypatch, width, key
):
    from playwright.sync_api import expect

    text, pick = f"{HOSTILE} {'x' * 200}", scheduler.pick
    ids = [*models[0].trained.encoder.text_ids(f"<think>why</think>{text}"), 2]
    monkeypatch.setattr(
        scheduler, "pick", lambda x, rows: pick(x, rows)._replace(tokens=[ids[len(y.ids)] for y in rows])
    )
    with serving(key) as server:
        page, addresses, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
        page.on("request", lambda request: addresses.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        for field, typed in [("#key", key)] * bool(key) + [("#prompt", "the ship")]:
            expect(page.locator(field)).to_be_focused()
            page.keyboard.type(typed)
            if field == "#prompt":
                page.locator("#tokens").evaluate("input => input.value = 900")
            page.keyboard.press("Enter")
        expect(page.locator(".status")).to_contain_text(["tokens in"] * 3, timeout=60_000)
        assert page.locator(".answer").all_text_contents() == [text] * 3
        expect(page.locator("#attach")).to_be_hidden()
        assert page.locator(".reasoning").all_text_contents() == ["why"] * 3
        assert page.title() == "anytune" and page.locator("main img, main script").count() == 0 and not errors
        assert all(address.startswith(server.url) for address in addresses)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        tops = {card.bounding_box()["y"] for card in page.locator(".card").all()}
        assert len(tops) == (1 if width > 1000 else 3)
        with page.expect_popup() as opened:
            page.get_by_role("link", name="Report").first.press("Enter")
        expect(opened.value).to_have_title("brief · anytune")


def test_escape_stops_the_answers(server, models, browser, script):
    from playwright.sync_api import expect

    script(models[0], "the ship " * 2000)
    page = browser.new_page()
    page.goto(server.url)
    page.locator("#tokens").fill("3900")
    page.locator("#prompt").fill("gulls")
    page.keyboard.press("Enter")
    expect(page.locator(".answer").first).to_contain_text("the ship")
    page.keyboard.press("Escape")
    expect(page.locator(".status")).to_have_text(["Stopped"] * 3)
    expect(page.locator("#send")).to_be_enabled()


_HAND_OVER = """([kind, content]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([new Uint8Array(content)], `${kind}.png`, { type: "image/png" }));
  const Made = kind === "paste" ? ClipboardEvent : DragEvent;
  const options = { clipboardData: transfer, dataTransfer: transfer, bubbles: true };
  document.activeElement.dispatchEvent(new Made(kind, options));
}"""


def test_images_are_shown_and_go_with_each_question_until_they_are_removed(serving, seeing_models, browser):
    from playwright.sync_api import expect

    files = [as_png(seeing.picture(seed, 400, 240)) for seed in range(3)]
    with serving(models=seeing_models) as server:
        page, sent, errors = browser.new_page(viewport={"width": 360, "height": 800}), [], []
        page.on("request", lambda request: request.method == "POST" and sent.append(request.post_data_json))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(server.url)
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add images").press("Enter")
        chosen = {"<img src=x>.png": files[0], "<b>broken.png": b"no image"}
        chooser.value.set_files([{"name": x, "mimeType": "image/png", "buffer": y} for x, y in chosen.items()])
        expect(page.locator("#notice")).to_contain_text("<b>broken.png cannot be read")
        for count, kind in ((2, "paste"), (3, "drop")):
            page.evaluate(_HAND_OVER, [kind, list(files[count - 1])])
            expect(page.locator("main img")).to_have_count(count)
        assert page.locator("main img").evaluate_all("all => all.map(x => x.naturalWidth)") == [400] * 3
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.locator("#tokens").fill("4")

        def images_asked_with(question):
            page.locator("#prompt").fill(question)
            with page.expect_response("**/chat/completions"):
                page.keyboard.press("Enter")
            expect(page.locator(".status")).to_contain_text(["tokens in"] * 3, timeout=60_000)
            for body, shown in zip(sent[-3:], page.locator(".answer").all_text_contents(), strict=True):
                keys = body | {"stream": False, "stream_options": None}
                assert shown == server.client.chat.completions.create(**keys).choices[0].message.content
            *parts, text = sent[-1]["messages"][0]["content"]
            assert text == {"type": "text", "text": question}
            return [base64.b64decode(x["image_url"]["url"].removeprefix("data:image/png;base64,")) for x in parts]

        assert images_asked_with("What are they?") == files
        page.get_by_role("button", name="Remove paste.png").click()
        assert images_asked_with("And now?") == files[::2] and not errors
