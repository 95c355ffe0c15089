"""--threshold-from: the threshold of a development set's result, to be applied to a test set."""

from dataclasses import replace
from decimal import Decimal
from operator import attrgetter
from pathlib import Path

from megabench.errors import MegabenchError, emit_warnings
from megabench.options.groups import OpenSetOptions, ProtocolOptions, ScoreMetric, VerificationOptions
from megabench.results import storage
from megabench.results.curve_points import count_required_attempts
from megabench.results.evaluation import GIVEN_METRIC, RunMetadata, ThresholdSource
from megabench.results.result import Result
from megabench.tabular import format_rate

DEFAULT_FAR = Decimal("1e-3")
SAME_SET_WARNING = (
    "--threshold-from names a result on this same test set, so the errors at its threshold are optimistic."
)


class DevelopmentResult:
    """The result that --threshold-from names, and its threshold at the requested FAR or FPIR."""

    def __init__(self, options: ProtocolOptions) -> None:
        verification_options = options.get_option_group(VerificationOptions)
        if verification_options.threshold is not None:
            raise MegabenchError("Both --threshold and --threshold-from are given. Omit one of them.")
        result = verification_options.threshold_from
        if isinstance(result, Path):
            result = storage.read_result(result, size_filter="largest")
        if not isinstance(result, Result):
            raise MegabenchError(f"--threshold-from must be a result or its path, not a {type(result).__name__}.")
        self.metadata = result.metadata
        self.description = str(result.path or f"The result of {result.name}")
        self.threshold_source = self._read_threshold(result, *_choose_target_rate(options))

    def validate_score_scale(self, metric: str, has_distances: bool | None = None) -> None:
        """Raise an error unless this run's `metric` and `has_distances` give scores on the threshold's scale."""
        development_metric = self.metadata.signature.fields.get("metric", ScoreMetric.COSINE)
        if development_metric != metric and GIVEN_METRIC not in (development_metric, metric):
            raise MegabenchError(
                f"{self.description} has a threshold for the metric {development_metric}, and this run uses {metric}. "
                "Run both with the same --metric."
            )
        if has_distances not in (None, self.metadata.has_distances):
            development_scale, test_scale = (
                ("similarities", "distances") if has_distances else ("distances", "similarities")
            )
            raise MegabenchError(
                f"{self.description} has a threshold for {development_scale}, and this run's scores are {test_scale}. "
                "Give both runs the same type of score."
            )

    def with_threshold_source(self, metadata: RunMetadata) -> RunMetadata:
        """Validate the test run's `metadata`, and return it with the threshold's source."""
        self.validate_score_scale(metadata.signature.fields.get("metric", ScoreMetric.COSINE), metadata.has_distances)
        has_keys = metadata.images and metadata.images.has_keys  # different sets without keys may share a digest
        warnings = emit_warnings([SAME_SET_WARNING] if has_keys and metadata.shares_test_set(self.metadata) else [])
        notes = [*metadata.notes, self.threshold_source.format_note()]
        return replace(
            metadata, threshold_source=self.threshold_source, notes=notes, warnings=[*metadata.warnings, *warnings]
        )

    def _read_threshold(self, result: Result, rate_name: str, target_rate: Decimal) -> ThresholdSource:
        get_curve = attrgetter("verification" if rate_name == "far" else "open_set")
        evaluation = result.get_main_evaluation(get_curve)
        rate_text = f"{rate_name.upper()} {format_rate(float(target_rate))}"
        if not (evaluation and (curve := get_curve(evaluation))):
            hint = "verification, such as that of `verify` or `pairs`" if rate_name == "far" else "open-set searches"
            raise MegabenchError(f"{self.description} has no threshold at {rate_text}. Use a result with {hint}.")
        roc = curve.roc
        if not roc.is_measured(target_rate):
            raise MegabenchError(
                f"{self.description} was counted only to FAR {format_rate(roc.max_far)}, so it has no threshold at "
                f"{rate_text}. Pass --far {format_rate(roc.max_far)}, or repeat that run with --full."
            )
        if (point := roc.at(target_rate)) is None:
            lowest_measurable_rate = Decimal(10) ** (1 - len(str(roc.impostor_count)))
            raise MegabenchError(
                f"{self.description} has {roc.impostor_count:,} impostor attempts, and a threshold at {rate_text} "
                f"needs {count_required_attempts(float(target_rate)):,}. Pass --{rate_name} "
                f"{format_rate(float(lowest_measurable_rate))} or higher, or use a larger development set."
            )
        return ThresholdSource(
            threshold=result.metadata.to_user_scale(point.threshold),
            rate_name=rate_name,
            rate=float(target_rate),
            model=result.name,
            test_set=result.metadata.test_set_name,
            evaluation=evaluation.caption,
            signature=result.signature,
            path=str(result.path) if result.path else None,
        )


def _choose_target_rate(options: ProtocolOptions) -> tuple[str, Decimal]:
    """Return the name and the value of the rate that sets the threshold: --far, or else --fpir, or else the default."""
    fars = options.get_option_group(VerificationOptions).far
    fpirs = options.get_option_group(OpenSetOptions).fpir
    if fars and fars != options.declarations["far"].default:
        rate_name, rates = "far", fars
    elif "fpir" in options.declarations and fpirs != options.declarations["fpir"].default:
        rate_name, rates = "fpir", fpirs
    else:
        return "far", DEFAULT_FAR
    if len(rates) > 1:
        raise MegabenchError(
            f"--threshold-from takes the threshold at one rate, and --{rate_name} has {len(rates)} values. "
            f"Pass one, such as --{rate_name} {format_rate(float(min(rates)))}."
        )
    return rate_name, rates[0]
