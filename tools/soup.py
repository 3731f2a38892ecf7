"""Average checkpoints that were fine-tuned from one start: all, or greedily by their score."""

from argparse import ArgumentParser
from pathlib import Path

from fis import FIS, Weights
from inference import Predictor
from miss import greedy_soup, uniform_soup
from support import options
from support.labels import read_annotations
from support.outputs import single_output
from support.scoring import headline, score_model


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("checkpoints", type=Path, nargs="+")
    add("--out", type=Path, required=True, help="the checkpoint to write")
    add("--annotations", type=Path, help="make the soup greedy, judged on these labels")
    add("--images", type=Path, help="where their images are (default: near them)")
    options.add_overwrite(parser)
    options.add_machine_options(parser)
    args = parser.parse_args(argv)

    outputs = single_output(args.out, [*args.checkpoints, args.annotations], args.overwrite)
    models = [FIS.load(path) for path in args.checkpoints]
    if len({model.config for model in models}) > 1:
        raise ValueError(
            "the checkpoints differ in variant, task, classes or size: use an ensemble"
        )
    soup = FIS(models[0].config)
    ingredients = [model.state_dict() for model in models]

    if args.annotations:
        labels = read_annotations(args.annotations, args.images, pairs=soup.config.parts == 2)
        machine = {name: getattr(args, name) for name in options.MACHINE_OPTIONS}

        def rate(weights: Weights) -> float:
            soup.load_state_dict(weights)
            return headline(score_model(Predictor(soup, threshold=0, **machine), labels))

        soup.load_state_dict(greedy_soup(ingredients, rate))
    else:
        soup.load_state_dict(uniform_soup(ingredients))
    with outputs.writing(args.out) as temporary:
        soup.save(temporary)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    options.run(main)
