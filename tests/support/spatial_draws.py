"""Random uses of the image and signal operators, as the arguments of `one_node`."""

import numpy as np

DRAWS = {}


def draws(function):
    DRAWS[function.__name__] = function
    return function


def pick(rng, *options):
    return options[rng.integers(len(options))]


def integers(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def floats(rng, *shape, low=-1.0, high=1.0):
    return rng.uniform(low, high, shape).astype("float32")


def stored_or_fed(rng, values, dtype="float32"):
    array = np.array(values, dtype)
    return pick(rng, array, array.tolist())


def window(rng, rank):
    kernel = integers(rng, 2, 3, rank)
    return {
        "kernel_shape": kernel,
        "strides": integers(rng, 1, 3, rank),
        "dilations": integers(rng, 1, 2, rank),
        "pads": integers(rng, 0, 1, 2 * rank),
    }


def positions(spatial, kernel_shape, strides, dilations, pads):
    room = np.add(spatial, np.reshape(pads, (2, -1)).sum(0))
    return ((room - np.subtract(kernel_shape, 1) * dilations - 1) // strides + 1).tolist()


@draws
def resize(rng):
    x, mode = floats(rng, 2, 2, *integers(rng, 3, 9, 2)), pick(rng, "nearest", "linear", "cubic")
    places = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
    places = pick(rng, *places.split(), "tf_crop_and_resize")
    antialias = int(mode != "nearest" and pick(rng, False, True))
    options = {
        "opset": 19,
        "mode": mode,
        "axes": pick(rng, [2, 3], [3, 2]),
        "coordinate_transformation_mode": places,
        "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "antialias": antialias,
        "exclude_outside": int((mode == "cubic" or antialias) and pick(rng, False, True)),
        "cubic_coeff_a": pick(rng, -0.5, -0.75),
        "extrapolation_value": 7.0,
    }
    roi = stored_or_fed(rng, [*rng.uniform(-0.2, 0.4, 2), *rng.uniform(0.6, 1.2, 2)])
    if pick(rng, False, True):
        scales = [pick(rng, 0.4, 0.5, 0.75, 1.5, 1.7, 2.0) for _ in range(2)]
        return "Resize", [x, roi, stored_or_fed(rng, scales)], options
    options["keep_aspect_ratio_policy"] = pick(rng, "stretch", "not_larger", "not_smaller")
    return "Resize", [x, roi, None, stored_or_fed(rng, integers(rng, 2, 12, 2), int)], options


@draws
def old_resize(rng):
    op_type, opset, least = pick(rng, ("Upsample", 9, 1), ("Resize", 10, 0.4))
    scales = stored_or_fed(rng, [1, 1, *rng.uniform(least, 2.5, 2)])
    options = {"opset": opset, "mode": pick(rng, "nearest", "linear")}
    return op_type, [floats(rng, 1, 2, 5, 6), scales], options


@draws
def tensorflow_resize(rng):
    nothing = np.zeros(0, "float32").tolist()
    options = {
        "opset": 11,
        "coordinate_transformation_mode": "tf_half_pixel_for_nn",
        "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    }
    sizes = [1, 1, *integers(rng, 2, 14, 2)]
    return "Resize", [floats(rng, 1, 1, 6, 8), nothing, nothing, sizes], options


@draws
def integer_resize(rng):
    dtype = pick(rng, "uint8", "int8", "int32")
    x = rng.integers(0, 256, (1, 2, 8, 6)).astype(dtype)
    return "Resize", [x, None, [1.0, 1.0, pick(rng, 0.5, 2.0), 2.0]], {"mode": "linear"}


@draws
def max_pool(rng):
    rank = pick(rng, 1, 2, 3)
    x = rng.integers(-3, 4, (2, 2, *integers(rng, 5, 7, rank)))  # Many cells tie.
    flags = {"ceil_mode": pick(rng, 0, 1), "storage_order": pick(rng, 0, 1), "outputs": 2}
    return "MaxPool", [x.astype(pick(rng, "float32", "int8", "uint8"))], window(rng, rank) | flags


@draws
def lp_pool(rng):
    rank = pick(rng, 1, 2, 3)
    x, p = floats(rng, 2, 2, *integers(rng, 5, 7, rank)), pick(rng, 1, 2, 3)
    if pick(rng, False, False, True):
        return "GlobalLpPool", [x], {"p": p}
    return "LpPool", [x], window(rng, rank) | {"p": p, "ceil_mode": pick(rng, 0, 1), "opset": 18}


@draws
def max_unpool(rng):
    x, indices = floats(rng, 2, 2, 3, 3), rng.integers(0, 36, (2, 2, 3, 3))
    options = window(rng, 2) | {"strides": [2, 2]}
    del options["dilations"]
    return "MaxUnpool", [x, indices, *pick(rng, [], [[2, 2, 9, 8]])], options


@draws
def conv_transpose(rng):
    options = window(rng, 2) | {"strides": [2, 3], "output_padding": integers(rng, 0, 1, 2)}
    del options["pads"]
    options |= {"output_shape": [pick(rng, 7, 8), pick(rng, 12, 13, 14)]}
    options |= {"auto_pad": pick(rng, "NOTSET", "SAME_UPPER", "SAME_LOWER")}
    weight = floats(rng, 2, 3, *options["kernel_shape"])
    return "ConvTranspose", [floats(rng, 1, 2, 4, 5), weight, floats(rng, 3)], options


@draws
def col2im(rng):
    rank = 2  # ONNX Runtime is wrong on other numbers of axes.
    shape, options = integers(rng, 5, 7, rank), window(rng, rank)
    count, size = np.prod(positions(shape, **options)), options.pop("kernel_shape")
    x = floats(rng, 2, 2 * np.prod(size), count)
    return "Col2Im", [x, shape, stored_or_fed(rng, size, int)], options | {"opset": 18}


@draws
def deform_conv(rng):
    options, groups, offset_groups = window(rng, 2), pick(rng, 1, 2), pick(rng, 1, 2, 4)
    out, kernel = positions([6, 7], **options), options["kernel_shape"]
    taps = offset_groups * np.prod(kernel)
    inputs = [
        floats(rng, 2, 4, 6, 7),
        floats(rng, 6, 4 // groups, *kernel),
        floats(rng, 2, 2 * taps, *out) * 3,
        pick(rng, None, floats(rng, 6)),
        pick(rng, None, floats(rng, 2, taps, *out)),
    ]
    options |= {"opset": 19, "group": groups, "offset_group": offset_groups}
    return "DeformConv", inputs, options


@draws
def grid_sample(rng):
    opset, rank, mode = pick(
        rng,
        *((16, 2, mode) for mode in ["nearest", "bilinear", "bicubic"]),
        *((20, 3, mode) for mode in ["nearest", "linear"]),
    )
    grid = floats(rng, 2, *[4] * rank, rank) * 3
    grid[0] = np.round(grid[0] * 4) / 4  # These fall on cells and halfway between them.
    options = {"opset": opset, "mode": mode, "align_corners": pick(rng, 0, 1)}
    options["padding_mode"] = pick(rng, "zeros", "border", "reflection")
    return "GridSample", [floats(rng, 2, 2, *integers(rng, 2, 5, rank)), grid], options


@draws
def affine_grid(rng):
    rank = pick(rng, 2, 3)
    inputs = [floats(rng, 2, rank, rank + 1), [2, 3, *integers(rng, 1, 4, rank)]]
    return "AffineGrid", inputs, {"opset": 20, "align_corners": pick(rng, 0, 1)}


def _boxes(rng, count, low, high):
    return np.sort(floats(rng, count, 2, 2, low=low, high=high), 1).reshape(count, 4)


@draws
def roi_align(rng):
    options = {
        "mode": pick(rng, "avg", "max"),
        "output_height": pick(rng, 1, 3),
        "output_width": 2,
        "sampling_ratio": pick(rng, 0, 2),
        "spatial_scale": pick(rng, 1.0, 0.6),
    }
    options |= pick(rng, {"opset": 10}, {"opset": 16})
    boxes = _boxes(rng, 6, -4, 13)
    boxes[0] = 2
    return "RoiAlign", [floats(rng, 2, 2, 8, 9), boxes, rng.integers(0, 2, 6)], options


@draws
def roi_pool(rng):
    rois = np.c_[rng.integers(0, 2, 30), _boxes(rng, 30, -9, 70).round()].astype("float32")
    options = {"pooled_shape": [pick(rng, 3, 7), 7], "spatial_scale": pick(rng, 1.0, 0.5)}
    return "MaxRoiPool", [floats(rng, 2, 2, 60, 62), rois], options


@draws
def suppression(rng):
    boxes = rng.integers(0, 6, (2, 20, 4)).astype("float32")
    scores = floats(rng, 2, 3, 20).round(1)
    bounds = [[pick(rng, 0, 3, 2**62)], [pick(rng, 0.0, 0.25, 0.5)], pick(rng, None, [0.0])]
    return "NonMaxSuppression", [boxes, scores, *bounds], {"center_point_box": pick(rng, 0, 1)}


@draws
def center_crop_pad(rng):
    inputs = [floats(rng, 4, 2, 5), stored_or_fed(rng, integers(rng, 1, 8, 2), int)]
    return "CenterCropPad", inputs, {"opset": 18, "axes": [-1, 0]}


@draws
def dft(rng):
    inverse, onesided = pick(rng, 0, 1), pick(rng, 0, 1)
    x = floats(rng, 2, 5, 6, 1 + inverse if onesided else pick(rng, 1, 2))
    options = {"inverse": inverse, "onesided": onesided}
    # ONNX Runtime is wrong where a one-sided spectrum must be cut or padded.
    lengths = () if inverse and onesided else (4, 7, 8)
    length, axis = pick(rng, None, *lengths), pick(rng, 1, 2, -2, -3)
    if pick(rng, False, True):
        return "DFT", [x, length], options | {"axis": axis}
    return "DFT", [x, length, stored_or_fed(rng, axis, int)], options | {"opset": 20}


@draws
def stft(rng):
    onesided, length = pick(rng, 0, 1), pick(rng, 5, 8)
    x = floats(rng, 2, 21, *pick(rng, [1], [], [1] if onesided else [2]))
    taper = floats(rng, length) if x.shape[2:] != (2,) else None
    frame = pick(rng, [taper, length], [None, length])
    return "STFT", [x, pick(rng, 1, 3), *frame], {"onesided": onesided}


@draws
def taper(rng):
    op_type = pick(rng, "HannWindow", "HammingWindow", "BlackmanWindow")
    options = {"periodic": pick(rng, 0, 1), "output_datatype": pick(rng, 1, 11)}
    return op_type, [stored_or_fed(rng, pick(rng, 2, 7, 100), int)], options


@draws
def mel_filters(rng):
    counts = [pick(rng, 8, 40, 80), pick(rng, 64, 400, 512), pick(rng, 16000, 22050)]
    edges = [pick(rng, 0.0, 20.0, 125.0), pick(rng, 3800.0, 7600.0, 8000.0)]
    return "MelWeightMatrix", [*counts, *edges], {}
