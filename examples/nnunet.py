"""Time the unmodified `nnUNetv2_predict` with and without `gradkernels run`, and compare labels.

    pip install nnunetv2
    python examples/nnunet.py

The model is nnU-Net's usual 3D full-resolution network with random weights, and the scan is
synthetic, so nothing is downloaded. All files go to a temporary folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from dynamic_network_architectures.architectures.unet import PlainConvUNet

CLASSES, SPACING = 4, [1.5, 1.5, 1.5]
NEAR_TIE = 1e-3
"""Two classes whose probabilities differ by less may change places through rounding."""

NETWORK = {
    "n_stages": 6,
    "features_per_stage": [32, 64, 128, 256, 320, 320],
    "kernel_sizes": [[3, 3, 3]] * 6,
    "strides": [[1, 1, 1]] + [[2, 2, 2]] * 5,
    "n_conv_per_stage": [2] * 6,
    "n_conv_per_stage_decoder": [2] * 5,
    "conv_bias": True,
    "norm_op_kwargs": {"eps": 1e-5, "affine": True},
    "nonlin_kwargs": {"inplace": True},
}
LAYERS = {"conv_op": "Conv3d", "norm_op": "InstanceNorm3d", "nonlin": "LeakyReLU"}


def plans(patch: int) -> dict:
    """What nnU-Net's planner would write."""
    architecture = {
        "network_class_name": f"{PlainConvUNet.__module__}.PlainConvUNet",
        "arch_kwargs": NETWORK | {key: f"torch.nn.{name}" for key, name in LAYERS.items()},
        "_kw_requires_import": list(LAYERS),
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [patch] * 3,
        "spacing": SPACING,
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
        "architecture": architecture,
    }
    for kind in "data", "seg", "probabilities":
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "order": 1}
    return {
        "dataset_name": "Dataset001_Synthetic",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "foreground_intensity_properties_per_channel": {"0": {}},
        "configurations": {"3d_fullres": configuration},
    }


def write_model(results: Path, patch: int) -> None:
    folder = results / "Dataset001_Synthetic" / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    (folder / "fold_0").mkdir(parents=True)
    labels = {"background": 0} | {f"organ {n}": n for n in range(1, CLASSES)}
    dataset = {"channel_names": {"0": "MR"}, "labels": labels, "file_ending": ".nii.gz"}
    (folder / "dataset.json").write_text(json.dumps(dataset))
    (folder / "plans.json").write_text(json.dumps(plans(patch)))
    torch.manual_seed(0)
    layers = {key: getattr(torch.nn, name) for key, name in LAYERS.items()}
    checkpoint = {
        "network_weights": PlainConvUNet(1, num_classes=CLASSES, **NETWORK, **layers).state_dict(),
        "trainer_name": "nnUNetTrainer",
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    torch.save(checkpoint, folder / "fold_0" / "checkpoint_final.pth")


def write_scan(folder: Path, size: list[int]) -> None:
    """Blobs under noise."""
    z, y, x = np.ix_(*(np.linspace(0, 9, n) for n in size))
    noise = np.random.default_rng(0).normal(size=size)
    image = sitk.GetImageFromArray(
        (200 + 80 * np.sin(z) * np.cos(y) * np.sin(x) + 9 * noise).astype(np.float32)
    )
    image.SetSpacing(SPACING)
    folder.mkdir()
    sitk.WriteImage(image, folder / "scan_0000.nii.gz")


def predict(launcher: list[str], folder: Path) -> tuple[float, np.ndarray]:
    """The wall time, and each class's probabilities."""
    tool = Path(sys.executable).with_name("nnUNetv2_predict")
    options = "-d 1 -c 3d_fullres -f 0 -device cpu --save_probabilities".split()  # noqa: SIM905
    command = [*launcher, tool, "-i", folder / "scans", "-o", folder / "labels", *options]
    places = dict.fromkeys(["nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"], str(folder))
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | places, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start, np.load(folder / "labels" / "scan.npz")["probabilities"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, nargs=3, default=[96, 96, 144], help="of the scan")
    parser.add_argument("--patch", type=int, default=96, help="a multiple of 32, from 64")
    given = parser.parse_args()
    launcher = [sys.executable, "-m", "gradkernels", "run"]
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), given.patch)
        write_scan(folder / "scans", given.size)
        predict([*launcher, "--report"], folder)  # It also warms the kernel cache.
        (stock_time, stock), (our_time, ours) = predict([], folder), predict(launcher, folder)
    *_, second, first = np.sort(stock, axis=0)
    differs = stock.argmax(0) != ours.argmax(0)
    wrong = np.count_nonzero(differs & (first - second > NEAR_TIE))
    print(
        f"stock {stock_time:.1f} s, gradkernels run {our_time:.1f} s: {stock_time / our_time:.2f}x"
    )
    print(f"{differs.sum()} of {differs.size} labels differ, {wrong} of them beyond a near tie")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
