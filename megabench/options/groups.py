"""The groups of options that several commands share."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from megabench.features import DataInput
from megabench.options import CONFIG_FILE_NAME, Names, Numbers, Option, Options, Panel
from megabench.options.parsers import (
    BOOLEAN,
    COLUMN_RANGE,
    DATA,
    FINITE_NUMBER,
    IMAGE_SIZE,
    MODEL,
    NOISE_LISTS,
    PATH,
    PATHS,
    PER_CHANNEL,
    POSITIVE_PER_CHANNEL,
    QUALITY_MEASURES,
    RANKS,
    RATE,
    RATES,
    RESULT,
    SCHEDULER,
    SEED,
    TEXT,
    ChannelValues,
    Choice,
    PythonModel,
    create_all_or_value_parser,
    create_enum_parser,
    create_integer_parser,
    create_list_parser,
    create_repeatable_parser,
)

type PathOption = Option[Path | None, str | Path | None]
type DataOption = Option[Any, DataInput | None]
type RatesOption = Option[tuple[Decimal, ...] | None, Numbers | None]
type Paths = str | Path | Iterable[str | Path]

FEATURE_OPTION_NAMES = ("features", "source", "probes", "enrolled", "gallery", "training")
DEFAULT_FPIRS = (Decimal("0.003"), Decimal("0.01"), Decimal("0.1"))


class CheckName(Choice):
    SELF_MATCH = "self-match"
    GALLERY_MATES = "gallery-mates"
    LABEL_SPELLING = "label-spelling"
    LABEL_NUMBERING = "label-numbering"
    LABEL_LEVEL = "label-level"
    MODEL_MISMATCH = "model-mismatch"
    CROP_ALIGNMENT = "crop-alignment"
    REVERSED_SCORES = "reversed-scores"
    ROW_ORDER = "row-order"
    PACKED_BITS = "packed-bits"


class ChannelOrder(Choice):
    RGB = "rgb"
    BGR = "bgr"


class LandmarkFrame(Choice):
    STORED = "stored"
    ORIENTED = "oriented"


class FailurePolicy(Choice):
    STOP = "stop"
    SKIP = "skip"
    MISS = "miss"


class ScoreMetric(Choice):
    COSINE = "cosine"
    L2 = "l2"
    HAMMING = "hamming"


class TieRule(Choice):
    LOSE = "lose"
    WIN = "win"


class NoiseMode(Choice):
    DROP = "drop"
    REPLACE = "replace"


class TemplateMode(Choice):
    MULTI = "multi"
    SINGLE = "single"


class MatrixType(Choice):
    SCORES = "scores"
    DISTANCES = "distances"


class EngineName(Choice):
    AUTO = "auto"
    INT8 = "int8"
    FAISS = "faiss"
    DENSE = "dense"
    CUDA = "cuda"


# fmt: off
class CommonOptions(Options):
    """The options of every command that reads images or features."""

    config: PathOption = Option(PATH, Panel.INPUTS,
        f"A TOML file of options. Default on the command line: {CONFIG_FILE_NAME}, if it is here.", default=None)
    failed: Option[FailurePolicy, str] = Option(create_enum_parser(FailurePolicy), Panel.READING,
        "Unreadable or all-zero features: stop, leave them out, or count their trials as failures.",
        default=FailurePolicy.STOP)
    progress: Option[bool] = Option(BOOLEAN, Panel.RUNNING,
        "Show progress bars. A command shows them on a terminal.", default=False)


class ImageOptions(CommonOptions):
    model: Option[Path | PythonModel | None, str | Path | PythonModel | None] = Option(MODEL, Panel.IMAGES,
        "An .onnx model, or an InsightFace model directory. With it, images are accepted wherever features are.",
        default=None)
    landmarks: Option[tuple[Path, ...] | None, Paths | None] = Option(PATHS, Panel.IMAGES,
        "Align by these landmarks: on each line an image, then five x y points. Repeatable.",
        default=None, is_repeatable=True)
    landmark_frame: Option[LandmarkFrame | None, str | None] = Option(create_enum_parser(LandmarkFrame), Panel.IMAGES,
        "For photos with an EXIF orientation: whether the landmarks refer to the stored or the oriented pixels.",
        default=None)
    detector: PathOption = Option(PATH, Panel.IMAGES, "Find and align faces with this SCRFD .onnx model.", default=None)
    resize: Option[bool] = Option(BOOLEAN, Panel.IMAGES,
        "Stretch whole images to the model's size, without aligning them.", default=False)
    flip: Option[bool] = Option(BOOLEAN, Panel.IMAGES, "Add the feature of each face's mirror image.", default=True)
    channels: Option[ChannelOrder, str] = Option(create_enum_parser(ChannelOrder), Panel.IMAGES,
        "The order of colours that the model takes.", default=ChannelOrder.RGB)
    mean: Option[ChannelValues | None, Numbers | None] = Option(PER_CHANNEL, Panel.IMAGES,
        "Subtracted from pixels of 0 to 255. Default: 127.5, or 0 if the graph scales its input.", default=None)
    std: Option[ChannelValues | None, Numbers | None] = Option(POSITIVE_PER_CHANNEL, Panel.IMAGES,
        "Divides pixels, after --mean. Default: 127.5, or 1 or 255 if the graph scales its input.", default=None)
    image_size: Option[tuple[int, int] | None, Numbers | None] = Option(IMAGE_SIZE, Panel.IMAGES,
        "The model's input size, if it declares none. Default: 112.", default=None)
    output_name: Option[str | None, str | int | None] = Option(TEXT, Panel.IMAGES,
        "The model's output that holds the features, if it has several: a name, or an index into a tuple.",
        default=None)
    batch: Option[int | None] = Option(create_integer_parser(1, 4096), Panel.IMAGES,
        "Images in a batch. Default: 4 for an .onnx model on a CPU, else 64.", default=None)
    select_identities: PathOption = Option(PATH, Panel.IMAGES,
        "Extract only the images of the identities in this file, one on each line.", default=None)
    select_keys: PathOption = Option(PATH, Panel.IMAGES,
        "Extract only the images whose keys are in this file, one on each line.", default=None)
    preview: PathOption = Option(PATH, Panel.IMAGES,
        "Write a .png sheet of some crops, as the model will see them.", default=None)
    keep_crops: Option[bool] = Option(BOOLEAN, Panel.IMAGES,
        "For a model in Python: keep the crops on disk, so that later calls do not decode or align again.",
        default=False)


    def find_default_landmarks(self) -> Path | None:
        """Return the path of the landmarks that the command's data set includes, or None."""
        return None


class ReadingOptions(ImageOptions):
    ending: Option[str | None] = Option(TEXT, Panel.READING,
        "The suffix of per-image files, if a directory holds several.", default=None)
    dim: Option[int | None] = Option(create_integer_parser(1, 65_536), Panel.READING,
        "Values per row, for raw float32 files.", default=None)
    feature_columns: Option[str | None] = Option(COLUMN_RANGE, Panel.READING,
        "The first and last feature column of a table, by name or by number from 1.", default=None)
    label_level: Option[int | None] = Option(create_integer_parser(1, 100), Panel.READING,
        "The directory of a key that names its identity; 1 is the outermost. Default: the innermost.", default=None)
    skip_check: Option[tuple[CheckName, ...] | None, Names | None] = Option(
        create_repeatable_parser(create_enum_parser(CheckName, "NAME")), Panel.READING,
        "Run although this input check fails. The result records it. Repeatable.", default=None, is_repeatable=True)


class KeyOptions(ReadingOptions):
    keys: DataOption = Option(DATA, Panel.INPUTS, "Image keys, one per row, for an array that has none.", default=None)


class LabelOptions(Options):
    labels: DataOption = Option(DATA, Panel.INPUTS,
        "Identities. Default: the file's labels, the list's ids, or each key's directory.",
        default=None, kw_only=False, config_parent_option="probes")


class ProbeSourceOptions(Options):
    """A separate group, so that `probes` precedes `labels` among the positional parameters."""

    probes: DataOption = Option(DATA, Panel.INPUTS,
        "Probe features (n, d): a file, or a directory of per-image files.", default=None, kw_only=False)


class ProbeOptions(LabelOptions, ProbeSourceOptions):
    probe_keys: DataOption = Option(DATA, Panel.INPUTS, "Keys for a probe array that has none.", default=None)
    probe_list: PathOption = Option(PATH, Panel.INPUTS, "Use only the probes in this list, in its order.", default=None)


class ScoreOptions(ReadingOptions):
    metric: Option[ScoreMetric, str] = Option(create_enum_parser(ScoreMetric), Panel.CONVENTIONS,
        "The score: cosine, minus the squared Euclidean distance, or the number of differing bits.",
        default=ScoreMetric.COSINE)


class SeedOptions(Options):
    seed: Option[int] = Option(SEED, Panel.CONVENTIONS, "Seeds draws, splits and intervals.", default=0)


class ThreadOptions(Options):
    threads: Option[int | None] = Option(create_integer_parser(1, 1024), Panel.RUNNING,
        "How many threads to use. Default: one for each core.", default=None)


class ClusterOptions(ThreadOptions):
    scheduler: Option[Any] = Option(SCHEDULER, Panel.RUNNING, "Run on this Dask cluster.", default=None)
    resume: Option[bool] = Option(BOOLEAN, Panel.RUNNING,
        "Save checkpoints, and resume from them after an interruption.", default=True)


class EngineOptions(Options):
    engine: Option[EngineName, str] = Option(create_enum_parser(EngineName, "NAME"), Panel.RUNNING,
        f"One of {', '.join(EngineName)}. All give the same counts.", default=EngineName.AUTO)


class GalleryOptions(SeedOptions, ScoreOptions, ThreadOptions, ProbeOptions):
    gallery: DataOption = Option(DATA, Panel.INPUTS,
        "Distractor features (m, d): a file, or a directory of per-image files or numbered shards.",
        default=None, kw_only=False)
    gallery_keys: DataOption = Option(DATA, Panel.INPUTS, "Keys for a gallery array that has none.", default=None)
    distractors: Option[tuple[int | Literal["all"], ...] | None, Numbers | None] = Option(
        create_list_parser(create_all_or_value_parser(create_integer_parser(1))), Panel.GALLERIES,
        "Gallery sizes, such as 1e6, 10,100,1e3 or all. Default: 10 to 1e6 by tens.", default=None)
    gallery_lists: PathOption = Option(PATH, Panel.GALLERIES,
        "One distractor list, or the devkit's directory of them.", default=None)
    sets: Option[int] = Option(create_integer_parser(1, 1000), Panel.GALLERIES,
        "Distractor sets of each size: the official sets, or seeds counting up from --seed.", default=1)
    noise: Option[tuple[str | Path, ...], Paths] = Option(NOISE_LISTS, Panel.GALLERIES,
        "Noise lists; repeatable. Default: published if the gallery's keys are MegaFace's.",
        default=("auto",), is_repeatable=True)


class NoiseModeOptions(Options):
    noise_mode: Option[NoiseMode, str] = Option(create_enum_parser(NoiseMode), Panel.CONVENTIONS,
        "Remove the images in noise lists, or treat them as InsightFace does.", default=NoiseMode.DROP)


class TemplateOptions(Options):
    templates: Option[TemplateMode, str] = Option(create_enum_parser(TemplateMode), Panel.CONVENTIONS,
        "Score an identity by its best image, or each image by itself.", default=TemplateMode.MULTI)


class RankOptions(Options):
    ranks: Option[tuple[int, ...] | None, Numbers | None] = Option(RANKS, Panel.METRICS,
        "Ranks to report. Default: 1,5,10,100.", default=None)


class VerificationOptions(Options):
    far: RatesOption = Option(RATES, Panel.METRICS,
        "False accept rates to report. Default: 1e-8 to 1e-3 by tens, and to 0.1 on complete curves.", default=None)
    threshold: Option[float | None] = Option(FINITE_NUMBER, Panel.METRICS,
        "Also count the errors at this threshold.", default=None)
    threshold_from: Option[Any] = Option(RESULT, Panel.METRICS,
        "Use as --threshold the one that this development set's result has at --far (default: 1e-3) or --fpir.",
        default=None)


class OpenSetOptions(Options):
    fpir: Option[tuple[Decimal, ...], Numbers] = Option(RATES, Panel.METRICS,
        "Open-set false alarm rates to report.", default=DEFAULT_FPIRS)


class CurveOptions(Options):
    full: Option[bool] = Option(BOOLEAN, Panel.METRICS,
        "Count complete curves: every rank, every false accept rate, the EER.", default=False)


class AttributeOptions(Options):
    attributes: DataOption = Option(DATA, Panel.METRICS,
        "A table such as key,sex,age. Count FAR and FRR for its groups, at --threshold or else at --far.",
        default=None, config_parent_option="probes")


class QualityOptions(Options):
    quality: Option[tuple[Any, ...], Any] = Option(QUALITY_MEASURES, Panel.METRICS,
        "Give the error-versus-discard curve of a table's column, or of the feature norm; repeatable. Default: none.",
        default=(), is_repeatable=True, config_parent_option="probes")
    starting_error: Option[Decimal | None, float | str | None] = Option(RATE, Panel.METRICS,
        "The FNMR that sets the threshold for --quality, if none is given. Default: 0.05.", default=None)
    discard_limit: Option[Decimal | None, float | str | None] = Option(RATE, Panel.METRICS,
        "The fraction of pairs discarded at which the pAUC of --quality ends. Default: 0.2.", default=None)


class NameOptions(Options):
    name: Option[str | None] = Option(TEXT, Panel.OUTPUT,
        "What to call the model in tables and plots.", default=None, config_parent_option="probes")


class OverwriteOptions(Options):
    overwrite: Option[bool] = Option(BOOLEAN, Panel.OUTPUT,
        "Replace the output even if other inputs or options made it.", default=False)


class ExtractionOptions(ImageOptions, ClusterOptions, OverwriteOptions):
    """The options that extraction reads. Any that a command lacks have their defaults."""


class ProtocolOptions(NameOptions, QualityOptions, OverwriteOptions, SeedOptions, ReadingOptions):
    """The options of every command that produces a result."""

    intervals: Option[bool] = Option(BOOLEAN, Panel.METRICS, "Give 95% intervals.", default=True)
    test_set: Option[str | None] = Option(TEXT, Panel.OUTPUT,
        "What to call the test set.", default=None, config_parent_option="probes")
    out: PathOption = Option(PATH, Panel.OUTPUT,
        "The result's .h5 file, or a directory for it. Default on the command line: results/.",
        default=None, config_parent_option="probes")
# fmt: on
