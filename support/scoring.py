"""A predictor and a label file to the figures of metrics.py."""

from collections.abc import Sequence

from tqdm import tqdm

from fis import Config
from inference import Found, Predictor
from metrics import Figures, Results, score
from support.images import read_image
from support.labels import Labels, Record
from support.machine import gathered, world
from support.reading import id_key


def category_ids(
    names: Sequence[str], ids: Sequence[int | str], labels: Labels
) -> list[int | str | None]:
    """The file's id for each of a model's classes: by name, or by id if a side has no names."""
    found = [labels.categories.get(name) for name in names]
    nameless = any(all(map(str.isdigit, side)) for side in (names, labels.categories))
    if nameless:
        known = {id_key(i): i for i in labels.categories.values()}
        found = [known.get(id_key(i)) for i in ids]
    if all(i is None for i in found):
        raise ValueError(
            f"the classes differ: the model has {list(names)}, and the labels have "
            f"{list(labels.categories)}; give the same thing the same name in both"
        )
    return found


def model_categories(config: Config, labels: Labels) -> list[int | str | None]:
    return category_ids(config.classes, config.category_ids, labels)


def ground_truth(labels: Labels) -> Results:
    truth = Results()
    ids = [1, 2] if labels.pairs else list(labels.categories.values())
    for record in labels.records:
        for masks, label, crowd, _ in record.instances + record.extras:
            truth.add(record.id, masks, category_id=ids[label], crowd=crowd)
    return truth


def predict_record(predictor: Predictor, record: Record) -> Found:
    return predictor(record.path if record.frame is None else read_image(record.path, record.frame))


def predict_labelled(predictor: Predictor, labels: Labels) -> Results:
    """Under torchrun each process takes its own images, and all get the whole result."""
    rank, processes = world()
    ids = model_categories(predictor.config, labels)
    share = labels.records[rank::processes]
    rows = []
    for record in tqdm(share, "evaluating", leave=False, disable=True if rank else None):
        found = predict_record(predictor, record)
        detections = zip(found.patches(), found.labels.tolist(), found.mask_scores.tolist())
        for patches, label, scores in detections:
            if ids[label] is not None:
                masks = [patch.rle(*record.size) for patch in patches]
                rows.append((record.id, masks, sum(scores) / len(scores), scores, ids[label]))
    results = Results()
    for process_rows in gathered(rows):
        for row in process_rows:
            results.add(*row)
    return results


def score_model(predictor: Predictor, labels: Labels) -> Figures:
    return score(ground_truth(labels), predict_labelled(predictor, labels))


def headline(figures: Figures) -> float:
    """The figure that models are compared by: SOAP for pairs, mask AP for single masks."""
    return figures.get("soap_segm", figures.get("instance_segm")) or 0


def table(figures: Figures) -> str:
    """The columns of FastInstShadow's Table 1, one a row, broken down by threshold and size."""
    titles = "AP", "AP50", "AP75", "small", "medium", "large"
    lines = [" " * 18 + "".join(f"{title:>8}" for title in titles)]
    for name in ("soap", "association", "instance"):
        for kind in ("segm", "bbox"):
            keys = [f"{name}{threshold}_{kind}" for threshold in ("", 50, 75)]
            keys += [f"{name}_{kind}_{area}" for area in titles[3:]]
            cells = ["-" if figures.get(key) is None else f"{figures[key]:.1f}" for key in keys]
            if keys[0] in figures:
                lines.append(f"{keys[0]:18}" + "".join(f"{cell:>8}" for cell in cells))
    return "\n".join(lines)
