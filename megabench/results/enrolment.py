"""The failure-to-enrol rate: the fraction of the labelled images that have no usable feature."""

from megabench.results.evaluation import GIVEN_METRIC, EnrolmentCounts, Json, RunMetadata
from megabench.results.metric_values import Metric, MetricValue

FAILURE_TO_ENROL = Metric("failure_to_enrol", "Failure to enrol", lower_is_better=True, headline_value_count=0)


def infer_enrolment_counts(metadata: RunMetadata, options: Json) -> EnrolmentCounts | None:
    """Derive the enrolment counts from `metadata.exclusion_counts`, for a result that does not record them.

    Return None if they cannot be derived: the run had only scores, or its skipped count may include distractors or
    images outside the selected subset.
    """
    exclusion_counts = metadata.exclusion_counts
    for image_noun in ("probes", "images"):
        if (
            metadata.images
            and (missed_count := exclusion_counts.get(f"failed_{image_noun}_counted_as_misses")) is not None
        ):
            skipped_count = exclusion_counts.get(f"failed_{image_noun}_skipped", 0)
            is_subset = any(map(options.get, ("probe_list", "enrolled_list", "draw_probes")))
            if skipped_count and (is_subset or (image_noun == "images" and options.get("gallery"))):
                return None
            return EnrolmentCounts(missed_count + skipped_count, len(metadata.images) + skipped_count)
    has_features = metadata.signature.fields.get("metric") != GIVEN_METRIC
    if metadata.images and metadata.is_pair_list and has_features and not any(exclusion_counts.values()):
        return EnrolmentCounts(0, len(metadata.images))
    return None


def create_enrolment_values(metadata: RunMetadata) -> list[MetricValue]:
    """Return the failure-to-enrol rate, or no value if the run does not record it."""
    if metadata.enrolment is None:
        return []
    failed_count, image_count = metadata.enrolment
    rate = failed_count / image_count
    return [MetricValue(FAILURE_TO_ENROL, None, rate, hit_count=image_count - failed_count, attempt_count=image_count)]
