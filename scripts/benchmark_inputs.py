"""Synthetic inputs for the benchmark. Run in the data directory: python benchmark_inputs.py NAME"""

import json
import shutil
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from benchmark_ijb import IJB_C_PARAMETERS, write_ijb

import megabench
from megabench.tools.demo import SyntheticModel

MILLION = 1_000_000


@dataclass(frozen=True)
class Spectrum:
    """The variance along each of a model's principal components: a peak, followed by a decay to zero."""

    active_fraction: float  # the fraction of the components that have significant variance
    decay_exponent: float
    peak_height: float
    peak_width: float
    isotropic_variance_fraction: float  # the fraction of the variance that is spread evenly over all components

    def compute_variances(self, dim):
        relative_index = np.arange(dim) / dim
        decay = np.clip(1 - (relative_index / self.active_fraction) ** self.decay_exponent, 0, None)
        curve = decay * (1 + self.peak_height * np.exp(-relative_index / self.peak_width))
        return curve / curve.sum() + self.isotropic_variance_fraction / dim


# Fitted to each model's unit features of 8,909 LFW images. The fraction of the variance in the first k components
# matches at every k: to 0.002 for ArcFace (InsightFace's w600k MobileFaceNet), 0.008 for FaceNet (20180408-102900).
ARCFACE_SPECTRUM = Spectrum(
    active_fraction=0.714, decay_exponent=0.51, peak_height=0.525, peak_width=0.101, isotropic_variance_fraction=1e-4
)
FACENET_SPECTRUM = Spectrum(
    active_fraction=0.16, decay_exponent=2.81, peak_height=2.23, peak_width=0.0249, isotropic_variance_fraction=5e-5
)
FLAT_SPECTRUM = Spectrum(
    active_fraction=np.inf, decay_exponent=1, peak_height=0, peak_width=1, isotropic_variance_fraction=0
)


def create_synthetic_model(spectrum=ARCFACE_SPECTRUM, dim=512, **options):
    """Return the demo's synthetic model, with the variances of `spectrum`."""
    model = SyntheticModel(dim, **options)
    components = model.basis / np.linalg.norm(model.basis, axis=1, keepdims=True)
    model.basis = np.float32(np.sqrt(spectrum.compute_variances(dim))[:, None] * components)
    return model


# Each set's overrides of the defaults: 80 identities x 50 images, 1M distractors, 512 float32 values, ArcFace's
# spectrum.
MEGAFACE_SETS = {
    "headline": {},
    # 0.74 gives FaceNet's median genuine cosine on LFW, 0.71.
    "facenet": {"spectrum": FACENET_SPECTRUM, "identity_variance_fraction": 0.74},
    "flat": {"spectrum": FLAT_SPECTRUM},
    "second-model": {"identity_variance_fraction": 0.6, "shared_gallery_set": "headline"},
    "small": {"identity_count": 82, "probe_count": 1002, "distractor_count": 10_000, "identity_variance_fraction": 0.4},
    "dim128": {"dim": 128},
    "binary128": {"dim": 128, "is_binary": True},
    "dim513": {"dim": 513},
    "dim2048": {"dim": 2048, "distractor_count": 250_000},
    "float16": {"dtype": np.float16},
    "unnormalised": {"log_norm_sigma": 0.1},
    "weak": {"identity_variance_fraction": 0.302, "shared_gallery_set": "headline"},
    "common-mean": {"common_mean_norm": 3.0},
    "hardest-last": {},
    "10000-probes": {"identity_count": 200, "probe_count": 10_000, "shared_gallery_set": "headline"},
    "500-of-one": {"first_identity_extra_count": 500, "shared_gallery_set": "headline"},
    "facescrub": {"probe_count": 3530, "shared_gallery_set": "headline"},
    "ten-million": {"dtype": np.float16, "distractor_count": 10 * MILLION},
}
BALANCED_SETS = {
    "enrolled": {"identity_count": 80, "images_per_identity": 5},  # the same identities as the set "headline"
    "four-20000": {"identity_count": 4, "images_per_identity": 5000, "dim": 128},
    **{f"plain{dim}-30000": {"identity_count": 3000, "images_per_identity": 10, "dim": dim} for dim in (128, 512)},
    **{
        f"binary{dim}-30000": {"identity_count": 3000, "images_per_identity": 10, "dim": dim, "is_binary": True}
        for dim in (128, 512)
    },
}


def write_megaface_set(
    name,
    identity_count=80,
    probe_count=4000,
    distractor_count=MILLION,
    dim=512,
    identity_variance_fraction=0.64,
    spectrum=ARCFACE_SPECTRUM,
    **variations,
):
    model = create_synthetic_model(spectrum, dim, identity_variance_fraction=identity_variance_fraction)
    rng = np.random.default_rng(1)

    def apply_variations(rows):
        rows = rows + np.float32(variations.get("common_mean_norm", 0)) * model.draw_independent_features(1, 4)
        rows = np.sign(rows) if variations.get("is_binary") else rows
        return (rows * rng.lognormal(0, variations.get("log_norm_sigma", 0), (len(rows), 1)).astype(np.float32)).astype(
            variations.get("dtype", "f4")
        )

    labels = np.sort(
        np.r_[
            np.zeros(variations.get("first_identity_extra_count", 0), int),
            np.arange(probe_count - variations.get("first_identity_extra_count", 0)) % identity_count,
        ]
    )
    features = model.draw_labelled_features(labels, identity_count, 1)
    features[::167] = model.draw_independent_features(len(features[::167]), 2)  # label noise, as in FaceScrub
    np.savez(f"{name}/probes.npz", features=apply_variations(features), labels=labels)
    if "shared_gallery_set" in variations:
        Path(f"{name}/gallery.npy").symlink_to(f"../{variations['shared_gallery_set']}/gallery.npy")
        return
    gallery = np.lib.format.open_memmap(
        f"{name}/gallery.npy", "w+", variations.get("dtype", "f4"), (distractor_count, dim)
    )
    for start, block in model.iterate_distractor_blocks(distractor_count):
        gallery[start : start + len(block)] = apply_variations(block)
    if name == "hardest-last":
        max_probe_scores = np.concatenate([(block @ features.T).max(axis=1) for block in np.array_split(gallery, 500)])
        gallery[:] = gallery[np.argsort(max_probe_scores)]


def write_labelled_set(name, image_count, set_variant):
    """Write a set with ten images per identity if `set_variant` is "even".

    Otherwise, as in LFW, most identities have one image and a few have hundreds. "weak" also uses a weaker model.
    """
    identity_sizes = (
        np.full(image_count, 10)
        if set_variant == "even"
        else np.random.default_rng(2).zipf(2.2, image_count).clip(1, 530)
    )
    labels = np.repeat(np.arange(image_count), identity_sizes)[:image_count]
    model = (
        create_synthetic_model(identity_variance_fraction=0.25) if set_variant == "weak" else create_synthetic_model()
    )
    np.savez(f"{name}/set.npz", features=model.draw_labelled_features(labels, labels.max() + 1, 1), labels=labels)


def write_mfr_sized_set(name, image_count=1_624_305):
    """Write a set with the size of InsightFace's MFR, its mean of 6.7 images per identity, and FaceNet's spectrum."""
    identity_sizes = np.random.default_rng(2).geometric(1 / 6.7, image_count)
    labels = np.repeat(np.arange(image_count), identity_sizes)[:image_count]
    features = create_synthetic_model(FACENET_SPECTRUM).draw_labelled_features(labels, labels.max() + 1, 1)
    np.savez(f"{name}/set.npz", features=features.astype(np.float32, copy=False), labels=labels)


def write_attributes(name, set_name):
    """Write two attributes, with two and seven groups, for each identity of the set `set_name`."""
    write_input(set_name)
    identities = np.unique(np.load(f"{set_name}/set.npz")["labels"])
    rows = [f"{identity},{'FM'[identity % 2]},site {identity % 7}" for identity in identities]
    Path(name, "table.csv").write_text("\n".join(["identity,sex,site", *rows]))


def write_balanced_set(name, identity_count, images_per_identity, dim=512, is_binary=False):
    labels = np.repeat(np.arange(identity_count), images_per_identity)
    features = create_synthetic_model(dim=dim).draw_labelled_features(labels, identity_count, 3)
    np.savez(f"{name}/set.npz", features=np.sign(features) if is_binary else features, labels=labels)


def create_megaface_key(row):
    """Return a MegaFace-style key for `row`, with three images per Flickr user."""
    user_id = 10_000_000 + row // 3 * 257
    return f"{str(user_id)[:3]}/{user_id}@N0{user_id % 9}/{4_000_000_000 + row}_{row % 3}.jpg"


def write_keyed_set(name):
    """Write the headline set with keys, and noise lists as long as the published ones."""
    with np.load("headline/probes.npz") as file:
        keys = [f"person_{label}/person_{label}_{row}.png" for row, label in enumerate(file["labels"])]
        np.savez(f"{name}/probes.npz", **file, keys=keys)
    gallery = np.load("headline/gallery.npy", mmap_mode="r")
    distractors = megabench.Features(gallery, list(map(create_megaface_key, range(MILLION))), synthetic=True)
    megabench.pack(distractors, f"{name}/gallery.h5", overwrite=True)
    Path(name, "noise").mkdir(exist_ok=True)
    Path(name, "noise/probes.txt").write_text(
        "\n".join([key.split("/")[1] for key in keys[::167]] + [f"other_{index}.png" for index in range(581)])
    )
    Path(name, "noise/distractors.txt").write_text("\n".join(map(create_megaface_key, range(0, MILLION, 1400))))


def write_feature_files(root, keys, features):
    for key, row in zip(keys, features, strict=False):
        path = Path(root, f"{key}_net.bin")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(struct.pack("<4i", len(row), 1, 4, 5) + row.tobytes())


def write_csv(name, features):
    import pandas

    pandas.DataFrame(features, map(create_megaface_key, range(len(features)))).to_csv(f"{name}/features.csv")


def write_parquet(name, features):
    """Write `features` with PyArrow's defaults, which put a million rows in one row group."""
    import pyarrow.parquet

    list_array = pyarrow.ListArray.from_arrays(np.arange(0, features.size + 1, features.shape[1]), features.reshape(-1))
    pyarrow.parquet.write_table(pyarrow.table({"embedding": list_array}), f"{name}/gallery.parquet")


def write_devkit_inputs(name):
    """Write one feature file per probe, and the devkit's lists for the files-1000000 directory."""
    with np.load("facescrub/probes.npz") as file:
        labels = [f"person_{label}" for label in file["labels"]]
        keys = [f"{label}/{label}_{row}.png" for row, label in enumerate(labels)]
        write_feature_files(f"{name}/probes", keys, file["features"])
    Path(name, "facescrub_features_list.json").write_text(json.dumps({"path": keys, "id": labels}))
    for size in (10**power for power in range(1, 7)):
        paths = list(map(create_megaface_key, np.random.default_rng(size).permutation(MILLION)[:size].tolist()))
        Path(name, f"megaface_features_list.json_{size}_1").write_text(json.dumps({"path": paths}))


def list_dependencies(name):
    """Return the names of the inputs that the input `name` is derived from."""
    if name.rpartition("-")[0] in ("files", "csv", "parquet") or "shared_gallery_set" in MEGAFACE_SETS.get(name, {}):
        return ["headline"]
    return {
        "keyed": ["headline"],
        "devkit": ["facescrub"],
        "results": ["headline", "second-model"],
        "checkpoints": ["results"],
    }.get(name, [])


def write_input(name):
    if Path(name, "done").exists():
        return
    input_type, _, size_text = name.rpartition("-")
    dependencies = list_dependencies(name)
    for dependency in dependencies:
        write_input(dependency)
    Path(name).mkdir(exist_ok=True)
    if name in MEGAFACE_SETS:
        write_megaface_set(name, **MEGAFACE_SETS[name])
    elif input_type == "files":
        write_feature_files(
            f"{name}/features",
            map(create_megaface_key, range(int(size_text))),
            np.load("headline/gallery.npy", mmap_mode="r"),
        )
    elif input_type in ("csv", "parquet"):
        {"csv": write_csv, "parquet": write_parquet}[input_type](
            name, np.load("headline/gallery.npy", "r")[: int(size_text)]
        )
    elif input_type in ("even", "skewed", "weak"):
        write_labelled_set(name, int(size_text), input_type)
    elif name.startswith("attributes-"):
        write_attributes(name, name.removeprefix("attributes-"))
    elif name in BALANCED_SETS:
        write_balanced_set(name, **BALANCED_SETS[name])
    elif name == "ijb":
        write_ijb(name, **IJB_C_PARAMETERS)
    elif name == "results":
        for dependency in dependencies:
            megabench.run(
                f"{dependency}/probes.npz", None, "headline/gallery.npy", out=f"{name}/{dependency}.h5", overwrite=True
            )
    elif name == "checkpoints":  # 30 copies cost as much to read and resample as 30 distinct results
        for epoch in range(30):
            copy_path = shutil.copy(f"results/{('headline', 'second-model')[epoch % 2]}.h5", f"{name}/{epoch}.h5")
            megabench.rename(copy_path, name=f"epoch{epoch}")
    else:
        {"mfr": write_mfr_sized_set, "keyed": write_keyed_set, "devkit": write_devkit_inputs}[name](name)
    Path(name, "done").touch()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        write_input(name)
