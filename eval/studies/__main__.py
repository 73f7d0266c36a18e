import argparse
from pathlib import Path

from eval.studies import cost, quality
from eval.studies.lab import Lab, publish

STUDIES = {"routing": quality.routing, "balance": quality.balance, "shape": quality.shape, "cost": cost.cost}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m eval.studies")
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--data", nargs="+", required=True, help="Files or Hub ids of text or conversations.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output_dir", type=Path, default=Path("results"))
    options = parser.parse_args(arguments)
    lab = Lab(options.data, options.steps, options.seeds)
    for name in options.studies:
        publish(STUDIES[name](lab), options.output_dir / name)


if __name__ == "__main__":
    main()
