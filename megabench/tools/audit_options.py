"""The options of `audit`, and the mode that they select: one labelled set, or probes and a gallery."""

from megabench.errors import MegabenchError
from megabench.options import Option, Panel, format_flag
from megabench.options.groups import DataOption, EngineOptions, KeyOptions, ScoreMetric
from megabench.options.parsers import DATA
from megabench.protocols.megaface import MegaFaceInputOptions, TieOptions

GALLERY_OPTION_NAMES = ("gallery", "gallery_keys", "gallery_lists", "distractors", "sets", "draw_probes", "enrolled")
CONVENTION_OPTION_NAMES = ("protocol", "ties", "noise_mode")  # of a run against a gallery
PROBE_OPTION_NAMES = ("probes", "labels", "probe_keys", "probe_list", "noise")


# fmt: off
class AuditOptions(MegaFaceInputOptions, KeyOptions, TieOptions, EngineOptions):
    features: DataOption = Option(DATA, Panel.INPUTS,
        "One labelled set (n, d) to audit, in place of --probes and --gallery.", default=None, is_argument=True)
    training: DataOption = Option(DATA, Panel.INPUTS,
        "Features of a training set, to search for the audited identities.", default=None)
    training_labels: DataOption = Option(DATA, Panel.INPUTS, "Their identities, if the file has none.", default=None)

    @property
    def has_gallery(self) -> bool:
        return self.gallery is not None or self.draw_probes is not None
# fmt: on


def resolve_audit_options(options: AuditOptions) -> AuditOptions:
    """Return `options` with the audited set as `probes`.

    Raise an error for an option that the selected mode does not use. A config file may describe inputs other than
    `features`, so its options for those inputs are ignored.
    """
    explicit_names = options.explicit_names
    if options.training_labels is not None and options.training is None:
        raise MegabenchError("--training-labels is given without --training. Pass both, or neither.")
    if options.features is None and options.has_gallery:
        if "keys" in explicit_names:
            raise MegabenchError("--keys applies to one labelled set. With a gallery, pass --probe-keys.")
        return options
    if options.features is None and options.probes is None:
        raise MegabenchError("There is nothing to audit. Pass one labelled set, or --probes and --gallery.")

    unused_names = [*GALLERY_OPTION_NAMES, *CONVENTION_OPTION_NAMES]
    if options.features is not None:
        unused_names += PROBE_OPTION_NAMES if options.probes is not None else ["probes"]
    for name in unused_names:
        if name in explicit_names and (name == "probes" or name not in PROBE_OPTION_NAMES):
            raise MegabenchError(
                f"{format_flag(name)} does not apply to the audit of one labelled set. Omit it, or give the inputs "
                "only as --probes and --gallery."
            )
    if options.metric is ScoreMetric.L2:
        if "metric" in explicit_names:
            raise MegabenchError("--metric l2 does not apply to the audit of one set, which uses cosines. Omit it.")
        unused_names.append("metric")
    if "keys" in explicit_names and "probe_keys" in explicit_names:
        raise MegabenchError("--keys and --probe-keys name the same list. Pass only --keys.")
    values = {
        name: value for name, value in vars(options).items() if name in explicit_names or name not in unused_names
    }
    options = AuditOptions(**values)
    uses_keys_option = "keys" in explicit_names or options.probe_keys is None
    return options.replace(
        features=None,
        probes=options.probes if options.features is None else options.features,
        probe_keys=options.keys if uses_keys_option else options.probe_keys,
        keys=None,
    )
