"""The steps that change an image's values and leave its pixels where they are.

Each is one `PixelOp`, with its parameters, its form in torch and its kernel for the CPU. The
kernels' loops are written so that they vectorise.

Each step has torchvision's meaning. Unsigned pixels are not rounded between steps, so one that
tells levels apart takes the nearest.
"""
