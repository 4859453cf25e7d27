"""Convolution and its transpose, on channels-last maps.

A volume is a batch of images: the planes under each place of the window lie side by side in their
channels.
"""

import math
from typing import Any

from tapes.core.dispatch import arrays_of, shape_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.devices import Array, array_module
from tapes.kernels.convolution import Im2col, Method, choose_method
from tapes.kernels.layout import FEW_CHANNELS, dense
from tapes.kernels.moments import add_to_rows, sum_of_rows
from tapes.kernels.windows import Pair, Window
from tapes.ops.elementwise import add, cast
from tapes.ops.products import as_matrix
from tapes.ops.shapes import reshape, tile, transpose
from tapes.ops.windows import by_planes, fold, unfold


def _as_2d(weight: Array, window: Window) -> Array:
    """A 1-D weight gets height 1."""
    return weight.reshape(*weight.shape[:2], *window.size)


def _weight_delta(
    method: Method, images: Array, maps: Array, weight: Array, window: Window
) -> Into:
    def write(out: Array | None) -> Array:
        out = array_module(weight).empty(weight.shape, weight.dtype) if out is None else out
        method.weight_delta(images, maps, _as_2d(out, window))
        return out

    return Into(write)


def _bias_delta(delta: Array) -> Into:
    return Into(lambda out: sum_of_rows(as_matrix(delta), out))


def _plus_bias(maps: Any, bias: Any) -> Any:
    return maps if bias is None else cast(add(maps, bias), maps.dtype)


@defines(arrays_of, residuals=["pixels"])
def conv(
    images: Array, weight: Array, bias: Array | None, *, window: Window, groups: int
) -> tuple[Array, Array]:
    """Cross-correlate `(N, H, W, C)` images."""
    pixels, weight = dense(images.astype(weight.dtype, copy=False)), _as_2d(weight, window)
    return choose_method(pixels, weight, window, groups).forward(pixels, weight, bias), pixels


@conv.joint_backward
def _conv_backward(
    delta: Array, pixels: Array, weight: Array, window: Window, groups: int
) -> tuple[Into, Into, Into]:
    delta, filters = dense(delta), _as_2d(weight, window)
    method = choose_method(pixels, filters, window, groups)
    return (
        Into(lambda _: method.images_delta(delta, filters, pixels.shape[1:3])),
        _weight_delta(method, pixels, delta, weight, window),
        _bias_delta(delta),
    )


@conv.decomposed
def _conv_decomposed(images: Any, weight: Any, bias: Any, *, window: Window, groups: int) -> Any:
    (filters, depth), area = weight.shape[:2], math.prod(window.size)
    pixels = len(images) * math.prod(window.output)
    patches = unfold(cast(images, weight.dtype), window=window).reshape(pixels, area, groups, depth)
    columns = patches.transpose(2, 0, 1, 3).reshape(groups, pixels, area * depth)
    matrices = weight.reshape(groups, -1, depth, area).transpose(0, 3, 2, 1)
    result = columns @ matrices.reshape(groups, area * depth, -1)
    return _plus_bias(result.transpose(1, 0, 2).reshape(len(images), *window.output, filters), bias)


@defines(arrays_of, residuals=["pixels"])
def conv_transpose(
    maps: Array, weight: Array, bias: Array | None, *, window: Window, groups: int, size: Pair
) -> tuple[Array, Array]:
    """The transpose of `conv`: from its result's shape to images of this height and width."""
    pixels, weight = dense(maps.astype(weight.dtype, copy=False)), _as_2d(weight, window)
    method = choose_method(pixels, weight, window, groups)
    if groups == 1 and weight.shape[1] <= FEW_CHANNELS:
        method = Im2col(window, groups)
    images = dense(method.images_delta(pixels, weight, size))
    return images if bias is None or not images.size else add_to_rows(images, bias), pixels


@conv_transpose.joint_backward
def _conv_transpose_backward(
    delta: Array, pixels: Array, weight: Array, window: Window, groups: int
) -> tuple[Into, Into, Into]:
    delta, filters = dense(delta), _as_2d(weight, window)
    method = choose_method(pixels, filters, window, groups)
    return (
        Into(lambda _: method.forward(delta, filters, None)),
        _weight_delta(method, delta, pixels, weight, window),
        _bias_delta(delta),
    )


@conv_transpose.decomposed
def _conv_transpose_decomposed(
    maps: Any, weight: Any, bias: Any, *, window: Window, groups: int, size: Pair
) -> Any:
    (filters, depth), area = weight.shape[:2], math.prod(window.size)
    pixels = math.prod(maps.shape[:3])
    rows = cast(maps, weight.dtype).reshape(pixels, groups, filters // groups).transpose(1, 0, 2)
    columns = rows @ weight.reshape(groups, -1, depth * area)
    patches = columns.reshape(groups, pixels, depth, area).transpose(1, 3, 0, 2)
    patches = patches.reshape(*maps.shape[:3], *window.size, groups * depth)
    return _plus_bias(fold(patches, window=window, size=size), bias)


def _flattened(weight: Any, groups: int) -> tuple[Any, int, int]:
    """The 2-D weight and groups for planes that lie side by side, and the stacks to a pixel.

    Groups are adjacent channels, so each has a stack of its own planes. A depthwise convolution
    stays one instead: its planes are stacked whole, and each has groups and results of its own.
    """
    filters, channels, planes, *size = shape_of(weight)
    if groups == 1 or channels > 1:
        return reshape(transpose(weight, (0, 2, 1, 3, 4)), (filters, -1, *size)), groups, groups
    return reshape(transpose(weight, (2, 0, 1, 3, 4)), (-1, 1, *size)), planes * groups, 1


def conv_volumes(volumes: Any, weight: Any, bias: Any, *, window: Window, groups: int) -> Any:
    """`conv` of `(N, D, H, W, C)`, with a window of three axes."""
    count, depth, height, width, channels = shape_of(volumes)
    planes, pixels = window.size[0], height * width
    if window.in_plane() == Window.tiling((1, 1), (height, width)):
        rows = reshape(volumes, (count, depth, pixels, channels))
        columns = reshape(weight, shape_of(weight)[:4])
        maps = conv(rows, columns, bias, window=window.through_planes(pixels), groups=groups)
        return reshape(maps, (count, *window.output, len(weight)))
    filters, parts, stacks = _flattened(weight, groups)
    through = window.through_planes(pixels * stacks)
    if through != Window.tiling((1, 1), (depth, pixels * stacks)):
        rows = reshape(volumes, (count, depth, pixels * stacks, channels // stacks))
        shape = count, window.output[0], height, width, planes * channels
        volumes = reshape(unfold(rows, window=through), shape)

    def convolve(images: Any) -> Any:
        if parts == groups:
            return conv(images, filters, bias, window=window.in_plane(), groups=groups)
        maps = conv(images, filters, None, window=window.in_plane(), groups=parts)
        return _plus_bias(reshape(maps, (*maps.shape[:3], planes, len(weight))).sum(3), bias)

    return by_planes(convolve, volumes)


def conv_transpose_volumes(
    maps: Any, weight: Any, bias: Any, *, window: Window, groups: int, size: tuple[int, ...]
) -> Any:
    """The transpose of `conv_volumes`, to volumes of this depth, height and width."""
    (count, depth, *_), channels = shape_of(maps), shape_of(weight)[1] * groups
    filters, parts, stacks = _flattened(weight, groups)
    planes, pixels = window.size[0], size[1] * size[2] * stacks
    settings = {"window": window.in_plane(), "groups": parts, "size": size[1:]}
    maps = maps if parts == groups else tile(maps, planes)
    through, early = window.through_planes(pixels), None
    if bias is not None and through.tiles((size[0], pixels)):  # the kernel adds it in place
        early, bias = reshape(tile(reshape(bias, (stacks, -1)), planes), -1), None
    patches = by_planes(lambda images: conv_transpose(images, filters, early, **settings), maps)
    patches = reshape(patches, (count, depth, pixels, planes, 1, channels // stacks))
    volumes = fold(patches, window=through, size=(size[0], pixels))
    return _plus_bias(reshape(volumes, (count, *size, channels)), bias)
