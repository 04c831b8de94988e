"""What takes the place of each library's calls."""

from __future__ import annotations

from gpuaug import skimage, transforms

READING = "gpuaug.Image(path)"

_STEPS = {
    "resize": "Resize", "thumbnail": "Resize", "rotate": "RandomRotation", "crop": "RandomCrop",
    "center_crop": "CenterCrop", "resized_crop": "RandomResizedCrop", "fit": "RandomResizedCrop",
    "pad": "Pad", "expand": "Pad", "copyMakeBorder": "Pad",
    "affine": "RandomAffine", "transform": "RandomAffine", "warpAffine": "RandomAffine",
    "perspective": "RandomPerspective", "warpPerspective": "RandomPerspective",
    "hflip": "RandomHorizontalFlip", "horizontal_flip": "RandomHorizontalFlip",
    "mirror": "RandomHorizontalFlip", "transpose": "RandomHorizontalFlip",
    "vflip": "RandomVerticalFlip", "vertical_flip": "RandomVerticalFlip",
    "flip": "RandomVerticalFlip", "elastic": "ElasticTransform",
    "adjust_brightness": "ColorJitter", "adjust_contrast": "ColorJitter",
    "adjust_saturation": "ColorJitter", "adjust_hue": "ColorJitter", "enhance": "ColorJitter",
    "gaussian": "GaussianBlur", "gaussian_blur": "GaussianBlur", "GaussianBlur": "GaussianBlur",
    "filter": "GaussianBlur", "random_noise": "GaussianNoise", "erase": "RandomErasing",
    "rgb2gray": "Grayscale", "grayscale": "Grayscale", "rgb_to_grayscale": "Grayscale",
    "gray2rgb": "RGB", "equalize": "RandomEqualize", "equalize_hist": "RandomEqualize",
    "autocontrast": "RandomAutocontrast", "rescale_intensity": "RandomAutocontrast",
    "invert": "RandomInvert", "posterize": "RandomPosterize", "solarize": "RandomSolarize",
    "adjust_sharpness": "RandomAdjustSharpness", "normalize": "Normalize",
    "to_tensor": "ToTensor", "pil_to_tensor": "PILToTensor", "to_dtype": "ToDtype",
    "img_as_float": "ToDtype", "img_as_float32": "ToDtype", "img_as_ubyte": "ToDtype",
}  # fmt: skip
_READERS = {
    "open", "load", "convert", "exif_transpose", "imread", "imdecode", "read_image", "read_file",
    "decode_image", "decode_jpeg", "decode_png",
}  # fmt: skip
_LIBRARIES = ("skimage", "PIL", "torchvision", "cv2", "imageio", "tifffile", "albumentations")


def replacement_for(call: str) -> str | None:
    """The nearest thing in gpuaug to a call with this dotted name, if there is any."""
    library, name = call.partition(".")[0], call.rpartition(".")[2]
    if library not in _LIBRARIES:
        return None
    if library == "skimage" and callable(vars(skimage).get(name)):
        return f"gpuaug.skimage.{name}"
    if name in _READERS:
        return READING
    step = name if name in transforms.__all__ else _STEPS.get(name)
    return step and f"gpuaug.transforms.{step}"
