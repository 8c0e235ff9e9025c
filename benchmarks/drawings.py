"""Images drawn from a seed, with what is true of each. They need no files and no fonts but Pillow's own."""

import datetime
import random

from PIL import Image, ImageDraw, ImageFont

_COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black")
_SIDES = {"triangle": 3, "square": 4, "pentagon": 5, "hexagon": 6}
_CORNERS = {"top left": (64, 64), "top right": (192, 64), "bottom left": (64, 192), "bottom right": (192, 192)}

_STARTS = ("Bel", "Cor", "Dun", "Fen", "Gal", "Har", "Kel", "Lor", "Mar", "Nor", "Pen", "Ros", "Sil", "Tor", "Wes")
_ENDS = ("brook", "crest", "dale", "field", "ford", "gate", "haven", "mont", "port", "stone", "view", "wood")
_TRADES = ("Bakery", "Cafe", "Corner", "Deli", "Foods", "Grocery", "Kitchen", "Market", "Pantry", "Store")
_GOODS = ("Apples", "Bread", "Butter", "Cheese", "Coffee", "Eggs", "Honey", "Juice", "Milk", "Rice", "Soup", "Tea")
_RECEIPT_PIXELS = 512


def shapes(draw: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """A 256-pixel image with a shape in each corner, and the answer to a question about each."""
    image, answers = Image.new("RGB", (256, 256), _pale(draw)), {}
    for corner, centre in _CORNERS.items():
        colour, shape = draw.choice(_COLOURS), draw.choice(list(_SIDES))
        circle = (*(x + draw.randint(-12, 12) for x in centre), draw.randint(28, 50))
        ImageDraw.Draw(image).regular_polygon(circle, _SIDES[shape], draw.randrange(360), colour)
        answers[f"What is in the {corner} corner of this image?"] = f"There is a {shape}, and it is {colour}."
    return image, answers


def receipt(draw: random.Random) -> tuple[Image.Image, dict[str, str]]:
    """A scanned receipt, and three of its fields. Each stands among lines that look like it, in no fixed place."""
    shop = f"{draw.choice(_STARTS)}{draw.choice(_ENDS)} {draw.choice(_TRADES)}"
    date = datetime.date(2019, 1, 1) + datetime.timedelta(draw.randrange(2500))
    prices = {name: draw.randint(80, 2400) for name in draw.sample(_GOODS, draw.randint(1, 4))}
    subtotal = sum(prices.values())
    total = subtotal + (tax := subtotal * draw.randint(4, 20) // 100)
    cash = (total // 1000 + 1) * 1000
    sums = {"Subtotal": subtotal} if draw.random() < 0.5 else {}
    sums |= {"Tax": tax, draw.choice(["TOTAL", "Total", "Amount due"]): total}
    sums |= {"Cash": cash, "Change": cash - total} if draw.random() < 0.5 else {}
    sign = draw.choice(["", "$"])
    items, sums_due = ([(name, f"{sign}{x / 100:.2f}") for name, x in part.items()] for part in (prices, sums))
    lines = [*items, (), *sums_due]
    for line in (draw.choice(["{}", "Date: {}"]).format(date),), (f"Receipt no. {draw.randint(1000, 9999)}",):
        lines.insert(draw.choice([0, len(lines)]), line)
    lines = [*[("Welcome to",)] * (draw.random() < 0.3), (shop,), *lines]
    return _scan(lines, draw), {"shop": shop, "date": str(date), "total": f"{total / 100:.2f}"}


def _scan(lines: list[tuple[str, ...]], draw: random.Random) -> Image.Image:
    """A slip of paper, askew on a table. A line is a text, a name with its amount, or empty for a rule."""
    font, width, margin = ImageFont.load_default(draw.randint(24, 28)), draw.randint(340, 440), 18
    pitch = font.size + draw.randint(3, 5)
    paper = Image.new("RGBA", (width, pitch * len(lines) + 2 * margin), _pale(draw))
    pen, (x, anchor) = ImageDraw.Draw(paper), draw.choice([(margin, "lm"), (width // 2, "mm")])
    for number, line in enumerate(lines):
        y = margin + pitch * number + pitch // 2
        if not line:
            pen.line([margin, y, width - margin, y], "black")
        places = [(x, anchor)] if len(line) == 1 else [(margin, "lm"), (width - margin, "rm")]
        for text, (at, side) in zip(line, places, strict=False):
            pen.text((at, y), text, "black", font, side)
    paper = paper.rotate(draw.uniform(-2, 2), Image.Resampling.BICUBIC, expand=True)
    table = Image.new("RGB", (_RECEIPT_PIXELS,) * 2, tuple(draw.randint(60, 160) for _ in "RGB"))
    table.paste(paper, [draw.randint(0, max(0, _RECEIPT_PIXELS - size)) for size in paper.size], paper)
    return table


def _pale(draw: random.Random) -> tuple[int, ...]:
    return tuple(draw.randint(232, 255) for _ in "RGB")
