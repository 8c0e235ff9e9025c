"""Tries every causal LM type of the installed transformers, tiny: python -m benchmarks.survey [TYPE ...]

Each takes a training step in anytune, and must match its own code on each row alone or be refused with a reason.
It needs a system that forks.
"""

import argparse
import contextlib
import io
import multiprocessing
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import transformers

from anytune.errors import did_you_mean, first_line
from anytune.hardware.child import dismiss_child
from anytune.models.loading.source import quiet_transformers
from benchmarks.survey_case import Finding, examine
from benchmarks.tiny_models import CAUSAL, CLASSES


def _examined(kind: str, folder: Path, quantize: str) -> Finding:
    with warnings.catch_warnings(action="ignore"), quiet_transformers(), contextlib.redirect_stderr(io.StringIO()):
        try:
            return examine(kind, folder, quantize)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(place.filename).name}:{place.lineno}"
            return Finding("wrong", f"it fails in {where} with {type(error).__name__}: {first_line(error)}")
        finally:
            dismiss_child()


def _send_finding(kind: str, folder: Path, quantize: str, parent: Connection) -> None:
    # A forked process has none of the threads of its parent's pool.
    torch.set_num_threads(1)
    parent.send(_examined(kind, folder, quantize))


def examine_apart(kind: str, seconds: float, quantize: str = "none") -> Finding:
    """In a copy of this process, which may crash or hang."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    with ours, tempfile.TemporaryDirectory() as folder:
        with theirs:
            (process := context.Process(target=_send_finding, args=(kind, Path(folder), quantize, theirs))).start()
        try:
            return ours.recv() if ours.poll(seconds) else Finding("wrong", f"it did not end in {seconds:g} s")
        except EOFError:
            process.join()
            return Finding("wrong", f"its process died with status {process.exitcode}")
        finally:
            process.kill()
            process.join()


def survey(kinds: Sequence[str], seconds: float, quantize: str) -> dict[str, Finding]:
    findings = {}
    for kind in kinds:
        findings[kind] = finding = examine_apart(kind, seconds, quantize)
        print(f"{kind:<28}{finding.verdict:<11}{finding.detail}", flush=True)
    return findings


def summary(findings: Mapping[str, Finding]) -> str:
    lines = [f"transformers {transformers.__version__}"]
    for title, is_causal in (("causal LM types", True), ("other multimodal types", False)):
        if counts := Counter(x.verdict for kind, x in findings.items() if (kind in CAUSAL) == is_causal):
            tried = f"{counts['matches']} match, {counts['refused']} refused, {counts['wrong']} wrong"
            lines.append(f"{title}: {tried}; {counts['not built']} could not be built tiny")
    for verdict in ("wrong", "not built"):
        if kinds := [kind for kind, x in findings.items() if x.verdict == verdict]:
            lines.append(f"{verdict}: {' '.join(kinds)}")
    return "\n".join(lines)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="a model_type; by default, all")
    parser.add_argument("--seconds", type=float, default=300, help="the most that one type may take")
    parser.add_argument("--quantize", choices=["none", "nf4"], default="none")
    options = parser.parse_args(arguments)
    for kind in set(options.types) - CLASSES.keys():
        parser.error(f"transformers has no causal or multimodal LM of type '{kind}'.{did_you_mean(kind, CLASSES)}")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        # What this imports and tries, no copy of the process has to.
        _examined("llama", Path(folder), options.quantize)
    findings = survey(options.types or sorted(CLASSES), options.seconds, options.quantize)
    print(f"\n{summary(findings)}")
    return int(any(x.verdict == "wrong" for x in findings.values()))


if __name__ == "__main__":
    raise SystemExit(main())
