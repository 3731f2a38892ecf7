"""Seeded scenes with exact labels: objects with their shadows, and basketball games.

Everything is built from convex polygons (K, 2) of (x, y). A model's are in units of its own
height, with y up from its foot; once placed they are in pixels, with y down.
"""

import colorsys

import cv2
import numpy as np

COURT_CLASSES = ("player", "referee", "ball")
_CIRCLE = np.stack(
    [f(np.linspace(0, 2 * np.pi, 32, endpoint=False)) for f in (np.cos, np.sin)], axis=1
)

_Rng = np.random.Generator
_Polygons = list[np.ndarray]


def _oval(x: float, y: float, rx: float, ry: float) -> np.ndarray:
    return _CIRCLE * (rx, ry) + (x, y)


def _slab(y0: float, y1: float, r0: float, r1: float, x0: float = 0, x1: float = 0) -> np.ndarray:
    """A trapezoid: half-width r0 about x0 at height y0, half-width r1 about x1 at y1."""
    return np.array([(x0 - r0, y0), (x0 + r0, y0), (x1 + r1, y1), (x1 - r1, y1)], float)


_OBJECTS = (
    [_oval(0, 0.5, 0.44, 0.5)],  # egg
    [_slab(0, 0.85, 0.34, 0.34), _slab(0.85, 1, 0.34, 0.24)],  # crate
    [_slab(0, 1, 0.44, 0.13)],  # cone
    [_slab(0, 0.5, 0.17, 0.14), _oval(0, 0.66, 0.42, 0.34)],  # tree
    [_oval(0, 0.33, 0.38, 0.33), _oval(0, 0.75, 0.26, 0.25)],  # snowman
    [_slab(0, 0.68, 0.38, 0.17), _oval(0, 0.77, 0.25, 0.23)],  # pawn
    [_slab(0.6, 1, 0.14, 0.23), _oval(0, 0.37, 0.39, 0.37)],  # vase
    [_slab(0, 0.55, 0.33, 0.33), _slab(0.55, 1, 0.44, 0.13)],  # hut
)


def _colour(
    rng: _Rng, hue: tuple = (0, 1), saturation: tuple = (0.5, 0.85), value: tuple = (0.7, 1)
) -> np.ndarray:
    rgb = colorsys.hsv_to_rgb(rng.uniform(*hue) % 1, rng.uniform(*saturation), rng.uniform(*value))
    return 255 * np.array(rgb, np.float32)


def _noise(rng: _Rng, rows: int, columns: int, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(
        rng.standard_normal((rows, columns), np.float32), size, interpolation=cv2.INTER_CUBIC
    )


def _fill(polygons: _Polygons, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape[:2], np.uint8)
    for polygon in polygons:
        cv2.fillConvexPoly(mask, np.rint(polygon * 16).astype(np.int32), (1,), shift=4)
    return mask.view(bool)


def _paint(
    image: np.ndarray, part: np.ndarray, colour: np.ndarray, ray: np.ndarray, stripes: tuple
) -> None:
    """Draw a part as if round and lit along `ray`, with `stripes` dark bands (across, down)."""
    y, x = np.divmod(np.flatnonzero(_fill([part], image.shape)), image.shape[1])
    offset = (np.stack([x, y], axis=1) - part.min(0)) / np.ptp(
        part, axis=0
    ) - 0.5  # (pixels, 2), from the centre
    shade = 1.02 - 0.45 * offset @ ray - 0.5 * (offset**2).sum(1)
    shade[offset @ stripes % 1 > 0.5] *= (
        0.25 if stripes[0] else 0.7
    )  # upright stripes are a referee's, near black
    image[y, x] = shade[:, None] * colour


def _develop(rng: _Rng, image: np.ndarray) -> np.ndarray:
    """Soften the polygons' edges and add grain, as a camera would."""
    grain = 2 * rng.standard_normal((*image.shape[:2], 1), np.float32)
    return (cv2.GaussianBlur(image, (3, 3), 0.55) + grain).clip(0, 255).astype(np.uint8)


def _visible(solids: np.ndarray, depth: list[float]) -> np.ndarray:
    """Trim masks (N, H, W) so that each pixel belongs to the nearest: the largest `depth`."""
    visible, taken = np.empty_like(solids), np.zeros_like(solids[0])
    for i in np.argsort(depth, kind="stable")[::-1]:
        visible[i] = solids[i] & ~taken
        taken |= solids[i]
    return visible


def _areas(masks: np.ndarray) -> np.ndarray:
    return np.array([np.count_nonzero(mask) for mask in masks])


def _ground(rng: _Rng, size: int) -> np.ndarray:
    """Mottled earth, tiles or planks, drawn from above and then seen in perspective."""
    texture = (
        1
        + 0.03 * _noise(rng, 8, 8, (256, 256))
        + rng.uniform(0.01, 0.04) * _noise(rng, 96, 96, (256, 256))
    )
    if rng.random() < 0.65:
        rows, columns = [(8, 8), (16, 16), (16, 2)][rng.integers(3)]
        texture *= (
            rng.uniform(0.94, 1.06, (rows, columns))
            .repeat(256 // rows, 0)
            .repeat(256 // columns, 1)
        )
        texture[:: 256 // rows] *= 0.82
        texture[:, :: 256 // columns] *= 0.82
    turn = np.vstack([cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 180), 170), (0, 0, 1)])
    unproject = np.array(
        [(1 / size, 0, -0.5), (0, 1.5 / size, -1), (0, 0.5 / size, 0.5)]
    )  # half scale at the top
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    texture = cv2.warpPerspective(
        texture, turn @ unproject, (size, size), flags=flags, borderMode=cv2.BORDER_WRAP
    )
    far, near = (_colour(rng, (0.03, 0.6), (0.08, 0.38), (0.68, 0.9)) for _ in range(2))
    return texture[..., None] * np.linspace((far + near) / 2, near, size, dtype=np.float32)[:, None]


def _pair(
    rng: _Rng, size: int, ray: np.ndarray, length: float
) -> tuple[float, _Polygons, _Polygons]:
    """An object in frame: the row where it stands, its parts, and their shadows along `ray`."""
    model = _OBJECTS[rng.integers(len(_OBJECTS))]
    lift = rng.uniform(0.25, 0.45) if rng.random() < 0.25 else 0  # hovering detaches the shadow
    stretch = (rng.uniform(0.9, 1.15), 1)
    model = [part * stretch + (0, lift) for part in model]
    upright = [part * (1, -1) for part in model]
    # A round object is as wide from the sun's side as from ours: its x goes across the ray, its y
    # along it. The shadow starts just under the object, so that the two touch, and the view
    # foreshortens the ground.
    flat = [
        (part - (0, 0.08)) @ np.array([(-ray[1], ray[0]), ray * length]) * (1, 0.8)
        for part in model
    ]
    points = np.concatenate(upright + flat)
    while True:
        foot = rng.uniform(0, size, 2)
        height = (size + foot[1]) * rng.uniform(0.155, 0.195)  # the ground's perspective
        if np.abs((foot + height * points) / size - 0.5).max() < 0.53:
            return (
                foot[1],
                [foot + height * part for part in upright],
                [foot + height * part for part in flat],
            )


def shadow_scene(rng: np.random.Generator, size: int = 192) -> tuple[np.ndarray, np.ndarray]:
    """One to four objects under one light: RGB (size, size, 3) and masks (N, 2, size, size).

    Each pair is an object, then its shadow. Objects hide what lies behind them; two shadows
    can share pixels.
    """
    if size < 32:
        raise ValueError(f"size must be at least 32, got {size}")
    shape, angle = (size, size), rng.uniform(0, 2 * np.pi)
    ray = np.array([np.cos(angle), np.sin(angle)])  # the way shadows fall
    length = (
        rng.uniform(0.95, 1.25) + 1.2 * max(0, -ray[1]) ** 8
    )  # a low sun shows a shadow from behind its object

    pairs: list[tuple[float, _Polygons, _Polygons]] = []
    whole = masks = np.zeros((0, 2, *shape), bool)
    least = 350 * (size / 192) ** 2  # pixels; a smaller mask is lost at stride 8
    wanted = rng.choice([1, 2, 3, 4], p=(0.1, 0.3, 0.35, 0.25))
    # Add pairs for as long as every mask stays mostly visible and shadows overlap only in part.
    for _ in range(25):
        pair = _pair(rng, size, ray, length)
        trial = np.concatenate([whole, [[_fill(polygons, shape) for polygons in pair[1:]]]])
        objects = _visible(trial[:, 0], [row for row, _, _ in [*pairs, pair]])
        shadows = trial[:, 1] & ~objects.any(0)
        if (
            (_areas(objects) >= np.maximum(least, 0.75 * _areas(trial[:, 0]))).all()
            and (_areas(shadows) >= np.maximum(least, 0.55 * _areas(trial[:, 1]))).all()
            and (_areas(shadows[:-1] & shadows[-1]) <= 0.25 * _areas(shadows).min()).all()
        ):
            pairs, whole, masks = [*pairs, pair], trial, np.stack([objects, shadows], axis=1)
        if len(pairs) == wanted:
            break
    if not pairs:  # under this light every object hid its own shadow
        return shadow_scene(rng, size)

    # Stains are as dark as shadows. They keep off the path of light past each object, which
    # tells them apart.
    dark = np.array(whole[:, 1].any(0), np.float32)
    paths = [
        np.concatenate([*flat, flat[0] + 0.25 * size * ray]).astype(np.float32)
        for _, _, flat in pairs
    ]
    taken = whole[:, 0].any(0) | _fill([cv2.convexHull(path)[:, 0] for path in paths], shape)
    for x, y in rng.uniform(0, size, (4, 2)):
        lobes = (size + y) * rng.uniform(
            (-0.03, -0.02, 0.025, 0.02), (0.03, 0.02, 0.055, 0.04), (3, 4)
        )
        stain = _fill([_oval(*lobe) + np.array([x, y]) for lobe in lobes], shape)
        if not (stain & taken).any():
            dark[stain] = 1

    umbra = cv2.GaussianBlur(dark, (0, 0), size * rng.uniform(0.003, 0.009))
    dimming = np.float32(rng.uniform(0.42, 0.6)) * np.array(
        [1, 0.95, 0.8], np.float32
    )  # the sky leaves shade blue
    image = _ground(rng, size) * (1 - umbra[..., None] * dimming)
    for _, parts, _ in sorted(pairs, key=lambda pair: pair[0]):
        for part in parts:
            _paint(image, part, _colour(rng), ray, (0, rng.choice([0, 0, 2, 3])))
    return _develop(rng, image), masks


def _arena(rng: _Rng, size: int) -> tuple[np.ndarray, np.ndarray]:
    """An empty court seen from the side, and the homography from its 28 x 15 metres to pixels."""
    width = size * 4 // 3
    far, near, left = rng.uniform((0.3, 0.84, 0.14), (0.38, 0.9, 0.28))
    corners = np.array([(left, far), (1.35, far), (1.75, near), (left - 0.3, near)])
    if rng.random() < 0.5:
        corners[:, 0] = 1 - corners[:, 0]
    court = _slab(0, 15, 14, 14, 14, 14)
    view = cv2.getPerspectiveTransform(
        court.astype(np.float32), (corners * (width, size)).astype(np.float32)
    )

    seats = rng.uniform(10, 85, (40, 64, 1)) * rng.uniform(0.6, 1.2, (40, 64, 3))
    image = cv2.resize(seats.astype(np.float32), (width, size), interpolation=cv2.INTER_CUBIC)
    image[int(near * size) :] = _colour(rng, value=(0.08, 0.16))
    image[int((far - 0.13) * size) : int(far * size)] = _colour(
        rng, (0.55, 0.7), (0.2, 0.5), (0.36, 0.46)
    )  # boards
    grain = 1 + 0.025 * _noise(rng, 110, 10, (width, size))
    wood = grain[..., None] * _colour(rng, (0.07, 0.1), (0.35, 0.55), (0.8, 0.9))
    cv2.copyTo(
        wood,
        _fill([_project(_slab(-0.7, 15.7, 15, 15, 14, 14), view)], image.shape).view(np.uint8),
        image,
    )

    paint = _colour(rng, value=(0.55, 0.8)).tolist()
    markings = [
        court,
        _slab(0, 15, 0, 0, 14, 14),
        _oval(14, 7.5, 1.8, 1.8),
    ]  # bounds, centre line, centre circle
    for x in (2.9, 25.1):
        key = _slab(5.05, 9.95, 2.9, 2.9, x, x)
        cv2.fillConvexPoly(image, np.rint(_project(key, view)).astype(np.int32), paint)
        markings += [key, _oval(5.8 if x < 14 else 22.2, 7.5, 1.8, 1.8)]
    lines = [np.rint(_project(marking, view)).astype(np.int32) for marking in markings]
    cv2.polylines(image, lines, True, (250, 250, 245), max(1, size // 192))
    return image, view


def _project(points: np.ndarray, view: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points[None], view)[0]


def _person(rng: _Rng, shirt: np.ndarray, shorts: np.ndarray, stripes: int) -> list[tuple]:
    """A figure in a random stance, as (polygon, colour, vertical stripes) in drawing order."""
    skin = _colour(rng, (0.04, 0.07), (0.4, 0.6), (0.35, 0.85))
    parts: list[tuple] = []
    for side in (-1, 1):
        foot, hand = side * rng.uniform((0.07, 0.18), (0.18, 0.28))
        parts.append((_slab(0, 0.4, 0.06, 0.08, foot, side * 0.08), shorts if stripes else skin, 0))
        parts.append((_slab(rng.uniform(0.42, 0.55), 0.78, 0.05, 0.07, hand, side * 0.13), skin, 0))
    parts += [
        (_slab(0.28, 0.46, 0.19, 0.15), shorts, 0),
        (_slab(0.46, 0.8, 0.15, 0.17), shirt, stripes),
    ]
    return [*parts, (_oval(0, 0.89, 0.1, 0.11), skin, 0)]


def court_scene(
    rng: np.random.Generator, size: int = 384
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A game: RGB (size, size * 4 // 3, 3), disjoint masks (N, H, W), COURT_CLASSES labels."""
    if size < 32:
        raise ValueError(f"size must be at least 32, got {size}")
    image, view = _arena(rng, size)
    hue = rng.random()
    kits = [_colour(rng, (h, h + 0.1), (0.7, 0.95)) for h in (hue, hue + 0.5)]
    figures: list[
        tuple[float, int, list[tuple]]
    ] = []  # the row where each stands, its label, its parts in pixels
    solids = masks = np.zeros((0, *image.shape[:2]), bool)
    for i, label in enumerate(
        np.repeat([2, 1, 0], rng.integers((1, 1, 4), (3, 3, 9)))
    ):  # balls, referees, players
        if label == 0:
            model = _person(rng, kits[i % 2], 0.8 * kits[i % 2], 0)
        elif label == 1:
            model = _person(rng, np.full(3, 245), np.full(3, 40), 3)
        else:
            model = [
                (
                    _oval(0, rng.uniform(0.14, 0.8), 0.14, 0.14),
                    _colour(rng, (0.04, 0.06), (0.9, 1), (0.9, 1)),
                    0,
                )
            ]
        for _ in range(20):
            across = (
                rng.choice([0, 15]) if label == 1 else rng.uniform(2.5, 13)
            )  # referees keep to the sidelines
            foot = _project(np.array([(rng.uniform(2, 22), across)]), view)[0]
            if not 0.08 * size < foot[0] < 1.25 * size:
                continue
            height = (0.11 * size + 0.165 * foot[1]) * rng.uniform(0.97, 1.03)
            parts = [(foot + polygon * (height, -height), *look) for polygon, *look in model]
            trial = np.concatenate([solids, [_fill([part[0] for part in parts], image.shape)]])
            visible = _visible(trial, [*(row for row, _, _ in figures), foot[1]])
            if (_areas(visible) >= 0.75 * _areas(trial)).all():
                figures, solids, masks = [*figures, (foot[1], label, parts)], trial, visible
                break

    for _, _, parts in sorted(figures, key=lambda figure: figure[0]):
        for polygon, colour, stripes in parts:
            _paint(image, polygon, colour, np.array([0.3, 0.5]), (stripes, 0))
    return _develop(rng, image), masks, np.array([label for _, label, _ in figures])
