"""Derives each migrated program from its original, by the only edits that a user is asked to make.

    python -m tests.migration.edits opencv_scenes

prints one. Imports are swapped, `torch.from_numpy` and `np.array` are removed, and the loader is
renamed, by rule. One program spells the former `torch.as_tensor`, and one the latter
`np.ascontiguousarray`. `MARKS` says which expressions are wrapped as pipelines and marked as masks.
"""

import ast
import sys
from pathlib import Path

FOLDER = Path(__file__).parent / "programs"
NAMES = sorted(path.stem for path in FOLDER.glob("*.py"))

# For each program: the pipelines that go into `gpuaug.translate`, and the masks that go into
# `gpuaug.Mask`, each as it reads once `torch.from_numpy` and `np.array` have gone.
MARKS = {
    "albumentations_cars": (["A.Compose(steps)"], []),
    "albumentations_change": (["A.Compose([*steps"], ["io.imread(self.root / 'binary'"]),
    "albumentations_leaves": (["get_transforms(train)"], []),
    "albumentations_streets": (["training_augmentation() if"], []),
    "albumentations_wheat": (["get_transform(train)"], []),
    "opencv_letterbox": ([], []),
    "opencv_pose": (["transforms.Compose("], []),
    "opencv_scenes": ([], ["label.long()"]),
    "pillow_aligned": (["transforms.Compose("], []),
    "pillow_deeplab": ([], ["Image.open(f'{self.root}/palette"]),
    "skimage_cells": (["ToTensor()"], ["mask.astype(np.int64)"]),
    "skimage_landmarks": ([], []),
    "skimage_saliency": ([], ["io.imread(self.label_name_list"]),
    "timm_deit": (["build_transform(train)"], []),
    "torchvision_classes": (["transforms.Compose(steps)"], []),
    "torchvision_detection": (["get_transform(train)"], []),
    "torchvision_joint": ([], ["Image.open(self.target_paths[index])"]),
    "torchvision_segmentation": ([], ["Image.open(os.path.join(self.root, 'palette'"]),
    "transformers_segformer": (["SegformerImageProcessor("], []),
    "transformers_vit": (["vit if train else dinov2"], []),
}

_IMPORTS = {
    "import cv2": "from gpuaug import cv2",
    "from PIL import": "from gpuaug.pil import",
    "from skimage": "from gpuaug.skimage",
    "import torchvision.transforms.functional": "import gpuaug.transforms.functional",
    "from torchvision.transforms import functional": "from gpuaug.transforms import functional",
}

# Beside the functionals, for `get_params`.
_CLASSES = {"from torchvision import transforms": "from gpuaug import transforms"}


class _ByRule(ast.NodeTransformer):
    def __init__(self, imports):
        self.imports = imports

    def visit_Import(self, node):
        line = ast.unparse(node)
        for old, new in self.imports.items():
            if line.startswith(old):
                return ast.parse(line.replace(old, new, 1)).body[0]
        return node

    visit_ImportFrom = visit_Import

    def visit_Call(self, node):
        self.generic_visit(node)
        called = ast.unparse(node.func)
        if called.endswith("DataLoader"):
            node.func = _expression("gpuaug.DataLoader")
        elif called in ("torch.from_numpy", "np.array", "np.ascontiguousarray"):
            (inner,) = node.args + node.keywords
            return inner
        elif called == "torch.as_tensor":  # `torch.from_numpy(x).to(dtype)`, by another name.
            (inner,), (dtype,) = node.args, node.keywords
            return _expression(f"{ast.unparse(inner)}.to({ast.unparse(dtype.value)})")
        return node


class _Wrapping(ast.NodeTransformer):
    """Wraps the one call or choice whose text begins with `start`."""

    def __init__(self, start, wrapper):
        self.start, self.wrapper, self.count = start, wrapper, 0

    def visit_Call(self, node):
        if not ast.unparse(node).startswith(self.start):
            return self.generic_visit(node)
        self.count += 1
        return ast.Call(_expression(self.wrapper), [node], [])

    visit_IfExp = visit_Call


def _expression(text):
    return ast.parse(text, mode="eval").body


def original(name):
    return (FOLDER / f"{name}.py").read_text()


def migrated(name):
    imports = _IMPORTS | _CLASSES if "get_params" in original(name) else _IMPORTS
    tree = _ByRule(imports).visit(ast.parse(original(name)))
    for wrapper, starts in zip(("gpuaug.translate", "gpuaug.Mask"), MARKS[name], strict=True):
        for start in starts:
            wrapping = _Wrapping(start, wrapper)
            tree = wrapping.visit(tree)
            assert wrapping.count == 1, f"{name} has {start} {wrapping.count} times"
    tree.body.insert(1, ast.parse("import gpuaug").body[0])
    return ast.unparse(tree)


if __name__ == "__main__":
    print(migrated(sys.argv[1]))
