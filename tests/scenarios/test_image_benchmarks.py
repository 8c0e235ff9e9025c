import json
import random
from collections import Counter
from pathlib import Path

import pytest

from benchmarks import drawings, image_cases, receipts
from benchmarks.results import Result
from benchmarks.workload import Workload
from tests.scenarios.test_benchmark import python


def test_each_case_has_its_own_images_but_the_later_epoch(tmp_path):
    cases = image_cases.cases(Workload("images", "", "", "none", 4, None, 3, "cpu"), tmp_path)
    files = [[json.loads(line) for line in Path(case.data).read_bytes().splitlines()] for case in cases]
    warm_up, first, later, four = (
        [Path(row["images"][0]).read_bytes() for row in rows] for rows in (files[0][:4], *(x[4:] for x in files))
    )
    assert len({*warm_up, *first, *four}) == 4 + 12 + 3
    assert sorted(later) == sorted(first) and later != first
    assert set(Counter(four).values()) == {4} and len(set(four[:4])) > 1
    assert len({json.dumps(row) for row in files[2][4:]}) == 12
    assert cases[0].feature_cache == cases[1].feature_cache != cases[2].feature_cache


@pytest.mark.full
def test_the_race_on_images_learns_as_trl_does_in_each_case(seeing_folder, tmp_path):
    flags = ["--workload", "images", "--model", seeing_folder(), "--steps", "2", "--device", "cpu"]
    flags += ["--precision", "fp32", "--trl-setting", "2,fp32", "--json", tmp_path / "race.json"]
    output = python("-m", "benchmarks.race", *flags)
    assert output.count("losses agree") == 3 and "ms an image" in output
    for case in (image_cases.FIRST, image_cases.LATER, image_cases.QUESTIONS):
        ours, theirs = Result.read(file := tmp_path / f"race-{case}.json").finishers
        assert ours.losses == pytest.approx(theirs.losses, rel=1e-4)
        assert "features" not in file.read_text(encoding="utf-8")


def test_a_seed_gives_the_same_receipt():
    assert (
        drawings.receipt(random.Random(1)) == drawings.receipt(random.Random(1)) != drawings.receipt(random.Random(2))
    )


def test_held_out_receipts_are_new_and_only_their_images_tell_them_apart(tmp_path):
    training, held_out = receipts.draw_rows(tmp_path, 6, 4, seed=0)
    assert len({row["answer"] for row in training + held_out}) == 10
    assert {row["question"] for row in training + held_out} == {receipts.QUESTION}
    assert receipts.chance(held_out) == 1 / 4
    for row, moved in zip(held_out, receipts.shuffled(held_out), strict=True):
        assert moved["answer"] == row["answer"] and moved["image"] != row["image"]


def test_one_wrong_field_is_no_exact_match():
    rows = [{"answer": '{"shop": "Belford Deli", "total": "1.50"}'}] * 2
    text = receipts.score([rows[0]["answer"], rows[0]["answer"].replace("1.50", "1.60")], rows)
    assert text == "exact match 50.0% (1 of 2); the answer holds shop 100%, total 50%"


@pytest.mark.full
def test_the_receipts_are_read_before_and_after_training(seeing_folder, tmp_path, capsys):
    sizes = ["--rows", "4", "--held-out", "2", "--gguf-rows", "0"]
    receipts.main(["--out", str(tmp_path), "--model", str(seeing_folder()), *sizes])
    assert capsys.readouterr().out.count("exact match 0.0% (0 of 2)") == 3
