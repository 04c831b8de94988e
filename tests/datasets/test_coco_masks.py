import numpy as np
import pytest
from pycocotools import mask as oracle

from gpuaug.datasets.coco_masks import draw, pack

HEIGHT, WIDTH = 37, 53


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_polygons_equal_pycocotools(decimals):
    rng = np.random.default_rng(decimals)
    for _ in range(300):
        # They cross themselves and each other, leave the image, and repeat a point.
        outlines = [rng.uniform(-15, 70, 2 * rng.integers(3, 9)).round(decimals) for _ in range(2)]
        polygons = [[*outline, *outline[-2:]] for outline in outlines]
        expected = oracle.decode(oracle.merge(oracle.frPyObjects(polygons, HEIGHT, WIDTH)))
        np.testing.assert_array_equal(draw([pack(polygons)], HEIGHT, WIDTH)[..., 0], expected)


@pytest.mark.parametrize("density", [0, 0.002, 0.5, 0.998, 1])
def test_both_kinds_of_run_lengths(density):
    mask = (np.random.default_rng(0).random((HEIGHT, WIDTH)) < density).astype(np.uint8)
    switches = np.flatnonzero(np.diff(mask.T.ravel(), prepend=0))
    plain = np.diff(switches, prepend=0, append=mask.size).tolist()
    for counts in (plain, oracle.encode(np.asfortranarray(mask))["counts"].decode()):
        shape = pack({"size": [HEIGHT, WIDTH], "counts": counts})
        np.testing.assert_array_equal(draw([shape], HEIGHT, WIDTH)[..., 0], mask)


def test_runs_that_miss_the_image_are_refused():
    with pytest.raises(ValueError, match="do not cover"):
        draw([pack({"size": [HEIGHT, WIDTH], "counts": [5, 5]})], HEIGHT, WIDTH)
