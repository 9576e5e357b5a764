"""Turns the candidate that no judge objects to into the bundle's manifest and files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx

from trtsub.analysis.work import flops, times_the_work
from trtsub.backend_rules import Rules
from trtsub.bundle.draft import Draft
from trtsub.bundle.manifest import Checked
from trtsub.compiler.build.builder import not_run
from trtsub.compiler.candidate import Candidate
from trtsub.compiler.decisions import Decisions
from trtsub.compiler.emit.describing import describe
from trtsub.compiler.emit.load_checks import check_files
from trtsub.compiler.judges.accuracy import AccuracyEvaluator
from trtsub.compiler.judges.unanswered import doubts_that_it_answers
from trtsub.compiler.judges.wrong import check_results
from trtsub.compiler.partition import weighs_cost
from trtsub.errors import listing
from trtsub.ir.index import walk
from trtsub.ir.weights import DRAFTS_FILE, Weights, is_draft
from trtsub.report.layout import amount
from trtsub.report.shortfalls import unchecked_engines
from trtsub.shapes.ranges.derive import Ranges


def emit(candidate: Candidate, rules: Rules, converter_warnings: list[str]) -> Draft:
    """The draft, with all that the report shows in its manifest.

    It asks again for what the judges have measured, which the builder remembers.
    """
    builder, decisions = candidate.builder, candidate.decisions
    draft, evaluator = candidate.draft(), AccuracyEvaluator(candidate)
    placement = "measured" if builder.runs_plans else "estimated"
    facts = {
        "placement": placement if weighs_cost(candidate.program, candidate.options) else "all",
        "accuracy": evaluator.accuracy(),
        "is_cacheable": not builder.worker.has_unsure_failures,
        "alerts": [
            *_wrong_converters(decisions),
            *unchecked_engines(_results_of_the_check(candidate)),
            *evaluator.alerts(),
        ],
        "warnings": [
            *(
                f"{name} is not exact, and is not used: {why}."
                for name, why in decisions.dropped_converters.items()
            ),
            *converter_warnings,
            *_multiplied_work(candidate),
            *_precision_warnings(candidate),
            *doubts_that_it_answers(candidate),
        ],
    }
    manifest = describe(draft.manifest.model_copy(update=facts), candidate, rules)
    return _with_checks(replace(draft, manifest=manifest), candidate)


def _with_checks(draft: Draft, candidate: Candidate) -> Draft:
    """With how each engine was checked, and the requests that check it when it loads."""
    kept, checked = check_files(draft, candidate), _results_of_the_check(candidate)
    files = {name: f"{name}.check.npz" for name in kept}
    for segment, built in candidate.built.items():
        name, is_on = candidate.names[segment], candidate.options.check
        facts = built.has_parsed_types, candidate.builder.makes_plans, name in kept
        checked.setdefault(name, not_run(is_on, *facts))
    program = draft.manifest.program.with_changes(
        lambda each: {"checked": checked.get(each.name), "check_requests": files.get(each.name)}
    )
    manifest = draft.manifest.model_copy(update={"program": program})
    return Draft(manifest, draft.path, {**draft.files, **{files[n]: kept[n] for n in kept}})


def _results_of_the_check(candidate: Candidate) -> dict[str, Checked]:
    """For each engine whose plan has run, by its name."""
    has_run = candidate.builder.runs_plans and candidate.options.check
    results = check_results(candidate).items() if has_run else ()
    return {candidate.names[s]: each for s, each in results if isinstance(each, Checked)}


def _wrong_converters(decisions: Decisions) -> Iterator[str]:
    for name in dict.fromkeys(name for name, _ in decisions.wrong_conversions):
        nodes = {node: why for (n, node), why in decisions.wrong_conversions.items() if n == name}
        where, why = listing((f"'{node}'" for node in nodes), 3), next(iter(nodes.values()))
        yield f"The converter {name} gives wrong results, and is not used for {where}: {why}."


def _multiplied_work(candidate: Candidate) -> Iterator[str]:
    nodes = [node for each in candidate.program.engines for node in walk(each.nodes)]
    for name, profile in candidate.prepared.ranges.profiles.items():
        typical = Ranges({name: profile}).typical
        found = [(e, times) for e in nodes if (times := times_the_work(e, typical)) > 1]
        if own := sum(flops(node, typical) for node, _ in found):
            true = sum(flops(node, typical) * times for node, times in found)
            request = f"the typical request of '{name}'" if name else "the typical request"
            yield (
                f"Each expert in use gets every token. So for {request}, the experts take "
                f"{amount(true, 'FLOP')}, which is {true / own:.3g} times what is counted for them."
            )


def _precision_warnings(candidate: Candidate) -> Iterator[str]:
    lowering, decisions = candidate.lowering, candidate.decisions
    floats = lowering.casting.format
    yield from decisions.warnings(floats)
    cast = (s for s in candidate.program.engines if not lowering.stays_as_exported(s, decisions))
    for op in sorted({op for s in cast for op in lowering.casting.refused_white_ops(s, decisions)}):
        yield f"{op} is on the white list, but cannot run in {floats} here."
    if lowering.quantizing.format and not lowering.quantizing.scheme:
        yield (
            f"The model is quantized already: precision={candidate.options.precision} quantizes no "
            "more of it, and the options for that do not apply."
        )


def write_files(draft: Draft, weights: Weights) -> None:
    for name, file in draft.files.items():
        if not isinstance(file, bytes):
            file.rename(weights.folder / name)
        elif name.endswith(".onnx"):
            write_model(onnx.ModelProto.FromString(file), weights.folder / name, weights)
        else:
            (weights.folder / name).write_bytes(file)
    (weights.folder / DRAFTS_FILE).unlink(missing_ok=True)


def write_model(model: onnx.ModelProto, path: Path, weights: Weights) -> None:
    for tensor in filter(is_draft, model.graph.initializer):
        tensor.CopyFrom(weights.store(tensor))
    path.write_bytes(model.SerializeToString())
