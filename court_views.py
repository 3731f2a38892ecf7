"""Training samples for --task court: data.py's records through court.py's priors and miss.py's augmentation."""

from functools import lru_cache

import cv2
import numpy as np
from pycocotools import mask as coco

import miss
from court import Court, detect_court
from data import Dataset, Record, Sample, cut, draw_mask, read_image
from fis import Config
from recipe import Settings

ZOOM = 0.75, 1.25  # of the scale at which prediction sees a frame
CENTRED = 0.5  # share of the windows that are put over someone; the rest also teach what the background is
PASTED = 5, 14  # at most so many copies go into a window, and into a whole view
DONORS = 2000  # instances kept for pasting

read_frame = lru_cache(maxsize=64)(read_image)  # a small data set is decoded once


def relight(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Another hall's light: exposure, white balance, saturation and gamma."""
    saturation = rng.uniform(0.6, 1.3)
    mix = np.diag(rng.uniform(0.7, 1.3) * rng.uniform(0.9, 1.1, 3)) @ (saturation * np.eye(3) + (1 - saturation) / 3)
    gamma = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.4, 0.3))
    return cv2.LUT(cv2.transform(image, mix), gamma.round().astype(np.uint8))


class CourtViews:
    """Call it with a record and a generator to get one augmented window, or one whole view, of that frame."""

    def __init__(self, dataset: Dataset, config: Config, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.courts: dict[int | str, Court] = {}
        self.roles: dict[int | str, list[miss.Role]] = {}
        self.donors: list[miss.Cutout] = []
        share = DONORS / max(sum(len(record.instances) for record in dataset.records), 1)
        rng = np.random.default_rng(settings.seed)
        for record in dataset.records:
            size = self.scaled(record, 1)
            frame = read_frame(record.path, record.frame)
            court = self.courts[record.id] = detect_court(frame)
            image, floor = cv2.resize(frame, size[::-1]), court.polygon * size[0] / record.size[0]
            self.roles[record.id] = []
            for (rle,), label, _ in record.instances:
                x, y, w, h = coco.toBbox(rle)
                role = miss.role_of((x + w / 2, y + h), court.polygon, config.classes[label])
                self.roles[record.id].append(role)
                whole = min(x, y) > 0 and x + w < record.size[1] and y + h < record.size[0]
                if whole and rng.random() < share and miss.in_one_piece(mask := draw_mask(rle, size)):
                    self.donors.append(miss.cut_out(image, mask, label, role, floor))
        self.growth = miss.fit_growth(self.donors)

    def summary(self) -> str:
        roles = [role for own in self.roles.values() for role in own]
        found = sum(court.found for court in self.courts.values())
        counts = ", ".join(f"{roles.count(role)} {role.name.lower()}s" for role in miss.Role)
        return f"a court in {found} of {len(self.courts)} frames (the others are used whole); {counts}"

    def scaled(self, record: Record, zoom: float) -> tuple[int, int]:
        scale = zoom * min(self.config.size / min(record.size), self.config.max_size / max(record.size))
        return max(round(record.size[0] * scale), 1), max(round(record.size[1] * scale), 1)

    def choose_box(self, record: Record, scale: np.ndarray, rng: np.random.Generator) -> tuple[int, int, int, int]:
        """A window within the court's crop, in the frame as resized by `scale` (x, y)."""
        crop = self.courts[record.id].crop if self.config.crop else (0, 0, *record.size[::-1])
        low, high = (np.reshape(crop, (2, 2)) * scale).round().astype(int)
        side = np.minimum(self.config.window or high, high - low)
        corner = rng.uniform(low, high - side)
        if record.instances and rng.random() < CENTRED:
            box = coco.toBbox(record.instances[rng.integers(len(record.instances))].masks[0])
            corner = (box[:2] + box[2:] / 2) * scale - side * rng.uniform(0.15, 0.85, 2)
        x, y = corner.clip(low, high - side).astype(int).tolist()
        return x, y, x + int(side[0]), y + int(side[1])

    def copies(
        self, shape: tuple[int, ...], floor: np.ndarray, zoom: float, rng: np.random.Generator
    ) -> list[miss.Placed]:
        placed = []
        for i in rng.integers(len(self.donors), size=rng.integers(PASTED[not self.config.window] + 1)):
            donor = self.donors[i]
            if rng.random() < 0.5:
                donor = donor._replace(image=donor.image[:, ::-1], mask=donor.mask[:, ::-1])
            if self.settings.style:
                donor = donor._replace(image=miss.restyle(donor.image, donor.mask, donor.role, rng))
            if self.settings.paste == "simple":
                x, y = rng.uniform(0, shape[1]), rng.uniform(0, shape[0]) + zoom * len(donor.mask) / 2
                placed.append(miss.Placed(donor, (x, y), zoom))
            elif spot := miss.place(donor, shape, floor, rng, self.growth):
                placed.append(spot._replace(scale=spot.scale * zoom))
        return placed

    def __call__(self, record: Record, rng: np.random.Generator) -> Sample:
        zoom = rng.uniform(*ZOOM)
        size = self.scaled(record, zoom)
        scale = np.divide(size, record.size)[::-1]
        box = self.choose_box(record, scale, rng)
        image, masks, labels = cut(record, read_frame(record.path, record.frame), 1, size, box)
        court, masks = self.courts[record.id], masks[:, 0]
        if self.settings.style:
            for mask, role in zip(masks, self.roles[record.id]):
                if rng.random() < 0.5:
                    image = miss.restyle(image, mask, role, rng)
        if self.donors and (self.settings.paste == "simple" or (self.settings.paste == "placed" and court.found)):
            placed = self.copies(image.shape, court.polygon * scale - box[:2], zoom, rng)
            image, masks, labels = miss.paste(image, masks, labels, placed, on_top=self.settings.paste == "simple")
        sample = Sample(relight(image, rng), masks[:, None], labels).visible()
        return sample.flipped() if rng.random() < 0.5 else sample
