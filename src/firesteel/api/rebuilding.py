"""Compiling a variant from its record, without the program."""

from dataclasses import replace

import torch

from firesteel.capture.result import Capture, Untraceable
from firesteel.driver.compilation import Compilation, Source
from firesteel.driver.host import target_for
from firesteel.driver.options import Options
from firesteel.driver.pipeline import TracedVariant, build_variant
from firesteel.driver.quantization import quantized
from firesteel.driver.report import Ledger
from firesteel.errors import UnsupportedError
from firesteel.saved.examples import examples_of
from firesteel.tune.source import tuned_schedules


def rebuilt(source: Source, options: Options, ledger: Ledger) -> Compilation:
    target = target_for(options)
    with ledger.stage("capture"):
        capture = captured_again(source, options)
    traced = TracedVariant(capture, source.modes, target, tuned_schedules, names=source.names)
    return build_variant(traced, options, ledger)


def captured_again(source: Source, options: Options) -> Capture:
    from firesteel.capture.replay import replay
    from firesteel.ops import library  # noqa: F401  (registers the rules)

    with torch.no_grad():
        try:
            capture = replay(source.record, source.signature, examples_of(source), options.strict)
        except Untraceable as error:
            raise UnsupportedError(f"The saved program cannot be rebuilt: {error}.") from error
    return quantized(replace(capture, inputs=source.inputs), options, source.names, source.calibration)
