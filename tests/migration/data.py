"""The files that the twenty programs read."""

import json

import numpy as np
import PIL.Image

from tests.loading import blocks, waves

SIZES = [(72, 96), (96, 80), (80, 80), (75, 110), (101, 77), (72, 96), (90, 120), (84, 70)]


def write(root):
    """Eight small scenes, each with every kind of target that some program wants."""
    for folder in ("images", "later", "labels", "palette", "binary", "aligned", "yolo"):
        (root / folder).mkdir()
    objects, classes, boxes = [], ["image_id,label"], ["image_id,x,y,w,h,label"]
    for n, (height, width) in enumerate(SIZES):
        name, ids = f"scene{n}", blocks(height, width, 14 + n) - 1
        # Brighter where the id is higher, so that a mask which has slipped from its image shows.
        picture = np.roll(waves(height, width), n, axis=2) // 2 + 6 * ids[..., None]
        image = PIL.Image.fromarray(picture)
        image.save(root / "images" / f"{name}.jpg", quality=95)
        (root / "classes" / f"class{n % 3}").mkdir(parents=True, exist_ok=True)
        image.save(root / "classes" / f"class{n % 3}" / f"{name}.jpg", quality=95)
        later = 255 - picture
        PIL.Image.fromarray(later).save(root / "later" / f"{name}.png")
        PIL.Image.fromarray(np.hstack([picture, later])).save(root / "aligned" / f"{name}.png")

        PIL.Image.fromarray(ids).save(root / "labels" / f"{name}.png")
        PIL.Image.fromarray((ids > 8) * np.uint8(255)).save(root / "binary" / f"{name}.png")
        indexed = PIL.Image.fromarray(ids)
        indexed.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
        indexed.save(root / "palette" / f"{name}.png")

        corners = np.array(
            [[2, 3, 14 + n, 16], [20, 25 + n, 55, 60], [40, 8, 68, 30 + 2 * n]], float
        )
        labels = [1 + n % 2, 3, 4]
        points = [[30.0 + n, 28.0], [45.0, 30.5], [38.0, 50.0 - n]]
        record = {"boxes": corners.tolist(), "labels": labels, "points": points}
        objects.append({"file_name": f"{name}.jpg", **record})
        classes.append(f"{name},{n % 3}")
        sides = corners[:, 2:] - corners[:, :2]
        for (x, y), (w, h), label in zip(corners[:, :2], sides, labels, strict=True):
            boxes.append(f"{name},{x},{y},{w},{h},{label}")
        relative = np.hstack([corners[:, :2] + sides / 2, sides]) / ([width, height] * 2)
        np.savetxt(root / "yolo" / f"{name}.txt", np.column_stack([labels, relative]))
    (root / "objects.json").write_text(json.dumps(objects))
    (root / "classes.csv").write_text("\n".join(classes))
    (root / "boxes.csv").write_text("\n".join(boxes))
    return str(root)
