import pytest

from gpuaug.datasets.coco.masks import draw, pack

SQUARE = [1, 1, 3, 1, 3, 3, 1, 3]
MIDDLE = [".....", ".##..", ".##..", "....."]
EMPTY = ["....."] * 4


def drawn(*segmentations):
    pixels = draw([pack(segmentation) for segmentation in segmentations], 4, 5)
    return [["".join(".#"[v] for v in row) for row in mask] for mask in pixels.transpose(2, 0, 1)]


def runs(counts, size=(4, 5)):
    return {"size": list(size), "counts": counts}


@pytest.mark.parametrize(
    ("segmentation", "picture"),
    [
        ([SQUARE], MIDDLE),
        (SQUARE, MIDDLE),
        ([[0, 0, 4, 4], SQUARE], MIDDLE),
        ([[0, 0, 4, 4]], EMPTY),
        (None, EMPTY),
        ([SQUARE, [2, 2, 9, 2, 9, 9, 2, 9]], [".....", ".##..", ".####", "..###"]),
        ([[-2.0, -2.0, 1.7, -2.0, 1.7, 9.0, -2.0, 9.0]], ["##..."] * 4),
        (runs([5, 2, 2, 2, 9]), MIDDLE),
        (runs("52207"), MIDDLE),
        (runs("0050K?"), ["..###", ".####", ".####", ".####"]),
        (runs([0, 20]), ["#####"] * 4),
        (runs([20]), EMPTY),
    ],
)
def test_each_way_of_writing_a_mask(segmentation, picture):
    assert drawn(segmentation, [SQUARE]) == [picture, MIDDLE]


@pytest.mark.parametrize(
    "segmentation",
    [
        *map(runs, [[5, 5], [5, 50], [25, -5], [], "55", "55;", "55P", "", "5é", "5KD"]),
        runs([5, 15], (5, 4)),
    ],
)
def test_runs_that_miss_the_image_are_refused(segmentation):
    with pytest.raises(ValueError, match="do not cover"):
        drawn(segmentation)


def test_an_endless_outline_is_refused():
    with pytest.raises(ValueError, match="million pixels"):
        drawn([[0, 0, 900_000, 1] * 50])
