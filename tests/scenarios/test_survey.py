"""The survey of model types, on a few of them, and with faults planted in the product."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from anytune.models import network, own_layers
from benchmarks import survey, survey_case

pytestmark = [pytest.mark.full, pytest.mark.skipif(not hasattr(os, "fork"), reason="the survey forks")]


def test_each_type_matches_or_is_refused():
    # Chameleon rules tokens out, Mllama's embedding is larger than its head, and Molmo 2 wants more in training.
    kinds = [x for x in ("chameleon", "mllama", "molmo2", "qwen2_audio", "falcon_h1") if x in survey.CLASSES]
    # In these, transformers takes the head, or the whole language model, for the decoder.
    kinds += [x for x in ("modernbert-decoder", "nemotron_h_omni") if x in survey.CLASSES]
    command = [sys.executable, "-m", "benchmarks.survey", *kinds, "xlnet"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    found = {words[0]: words[1:] for words in map(str.split, lines) if words}
    assert all(found[kind][0] == "matches" and found[kind][-1] == "PEFT" for kind in kinds)
    assert found["xlnet"][0] == "refused"
    assert "causal LM types: 3 match, 1 refused, 0 wrong; 0 could not be built tiny" in lines


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_nf4_is_compared_with_its_decoded_weights():
    assert survey.examine_apart("gpt2", 200, "nf4").verdict == "matches"


def _head_taken_for_plain(patch):
    patch.setattr(own_layers, "probe_head", lambda model: (network.LogitTransform(), ""))


def _gradient_off_by_a_hundredth(patch):
    own = own_layers.label_hidden_states

    def faulty(*arguments, **options):
        hidden = own(*arguments, **options)
        return hidden + (hidden - hidden.detach()) / 100

    patch.setattr(own_layers, "label_hidden_states", faulty)


FAULTS = {
    "loss off by": _head_taken_for_plain,
    "gradients by 1e-02": _gradient_off_by_a_hundredth,
    "ZeroDivisionError": lambda patch: patch.setattr(survey_case, "prepare", lambda _: 1 / 0),
    "died with status 9": lambda patch: patch.setattr(survey, "examine", lambda *_: os._exit(9)),
}


@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("symptom", FAULTS)
def test_a_planted_fault_is_found(symptom, monkeypatch):
    FAULTS[symptom](monkeypatch)
    finding = survey.examine_apart("cohere", seconds=200)
    assert finding.verdict == "wrong" and symptom in finding.detail


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_hang_costs_only_its_own_type(monkeypatch):
    monkeypatch.setattr(survey, "examine", lambda *_: time.sleep(600))
    assert survey.examine_apart("cohere", seconds=0.1) == survey.Finding("wrong", "it did not end in 0.1 s")
