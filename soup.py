"""Average checkpoints that were fine-tuned from one start: all of them, or greedily by their score on a file."""

from argparse import ArgumentParser
from pathlib import Path

from torch import Tensor

import cli
from data import read_annotations
from evaluate import headline, score_model
from fis import FIS
from inference import Predictor
from miss import greedy_soup, uniform_soup


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint to write")
    parser.add_argument("--annotations", type=Path, help="make the soup greedy, judged on this file")
    parser.add_argument("--images", type=Path, help="where its file names start (default: beside it)")
    cli.add_machine_options(parser)
    args = parser.parse_args(argv)
    if args.out.exists():
        raise ValueError(f"{args.out} already exists")
    models = [FIS.load(path) for path in args.checkpoints]
    if len({model.config for model in models}) > 1:
        raise ValueError("the checkpoints differ in variant, task, classes or input size; use them as an ensemble")
    soup, ingredients = FIS(models[0].config), [model.state_dict() for model in models]

    def rate(weights: dict[str, Tensor]) -> float:
        soup.load_state_dict(weights)
        predictor = Predictor(soup, threshold=0, device=args.device, precision=args.precision, compile=args.compile)
        return headline(score_model(predictor, dataset))

    if args.annotations:
        dataset = read_annotations(args.annotations, args.images, pairs=soup.config.paths == 2)
    soup.load_state_dict(greedy_soup(ingredients, rate) if args.annotations else uniform_soup(ingredients))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    soup.save(args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    cli.run(main)
