"""Run folders made by hand, and a reader of their reports."""

import json
from html.parser import HTMLParser

from tests import tiny

HOSTILE = (
    "</style></title><script>document.title='ran'</script><img src=x onerror=\"document.title='ran'\">"
    '{{ 7 }} """ \x1b[2J \u202eabc'
)
# As the page and the terminal spell it.
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


def step(number, **changes):
    line = {"step": number, "loss": 2 / number, "grad_norm": 1.0, "lr": 2e-4, "tokens": 300, "seconds": 0.5}
    return line | {"peak_bytes": 3 << 30} | changes


def save_run(folder, steps=3, recipe="lr: 0.001\nrank: 16\n", **record):
    folder.mkdir(parents=True)
    record = {"format_version": 1, "summary": {"status": "finished"}} | record
    (folder / "run.json").write_text(json.dumps(record), encoding="ascii")
    (folder / "recipe.yaml").write_text(recipe, encoding="utf-8")
    tiny.write_jsonl(folder / "metrics.jsonl", map(step, range(1, steps + 1)) if isinstance(steps, int) else steps)
    return folder


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.elements, self._texts, self._plot = [], [], None
        self.feed(file.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self._plot = dict(attributes).get("id") if tag == "figure" else self._plot
        self.elements.append({"tag": tag, "plot": self._plot, "class": "", **dict(attributes)})

    def handle_data(self, data):
        self._texts += [data] * (self.lasttag != "style")

    def drawn(self, plot, kind):
        """The elements of a plot that have this tag or class."""
        return [x for x in self.elements if x["plot"] == plot and kind in (x["tag"], *x["class"].split())]

    def points(self, plot, kind="curve"):
        """Of each line, in percentages from the left and from the top."""
        return [[tuple(map(float, x.split(","))) for x in path["d"][1:].split()] for path in self.drawn(plot, kind)]
