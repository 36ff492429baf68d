"""Write the README's table of headline figures from the benchmarks' blocks in docs/results.md."""

import re

from benchmarks.cache import ROOT
from benchmarks.output import BLOCK, PAGE
from skipscope._utils.files import write_text

README = ROOT / "README.md"
TABLE = re.compile(r"(?<=<!-- headlines -->\n).*?(?=<!-- end -->)", re.DOTALL)


def headlines(page):
    """Each figure is found by its block, and by the words of its row and column or its sentence."""
    blocks = {block["line"]: block[0].splitlines() for block in BLOCK.finditer(page)}

    def cell(command, row, column):
        """Of "3 of 4 (75.0%)", only the percentage."""
        rows = [line.strip("| ").split(" | ") for line in blocks[command] if line.startswith("|")]
        figure = {cells[0]: cells for cells in rows}[row][rows[0].index(column)]
        return "**{}**".format(re.sub(r".*\((.+)\)", r"\1", figure))

    def causes(command, start, alarms):
        (line,) = (line for line in blocks[command] if line.startswith(start))
        named, wrongly = re.findall(r"\d+ of \d+", line)
        return f"**{named}**, with {alarms} in **{wrongly}**"

    def alarm(name):
        warned, wrongly = (
            cell("instability", name, each) for each in ("Warned before the onset", "Healthy runs warned")
        )
        return f"{warned}, with false alarms in {wrongly}"

    def cured(method, flag="--no-peers"):
        return cell(f"survey --cure {flag}", method, "No longer fail")

    def near_best(rate):
        return cell("rates", rate, "Regret of at most 0.1")

    pairs = "pairs --part held_out --quiet"
    (earlier,) = re.findall(r"Earlier sets of pairs scored (.+? to .+?%)", page)
    rows = [
        (
            "[Naming the cause](docs/results.md#causes) of a broken set-up",
            causes(pairs, "`diagnose`", "false alarms or no verdict")
            + f". Earlier fresh sets scored {earlier}",
            "torchtest2, counting its warnings: "
            + causes(f"{pairs} --peer", "By its failures and warnings", "false alarms"),
        ),
        (
            "[Predicting whether a run will train](docs/results.md#verdicts), "
            "for runs that clearly train or fail",
            f"{cell('survey', 'All', 'With the optimiser')} right; "
            f"{cell('survey', 'All', 'Without it')} without the optimiser",
            "",
        ),
        (
            "[Curing a run that fails](docs/results.md#repairs)",
            f"{cured('Repair, at the rate that it advises')} with its advised rate; "
            f"{cured('Repair, at the old rate')} at the old rate",
            f"LSUV: {cured('LSUV', '--only-peers')}. AnyInit: {cured('AnyInit', '--only-peers')}",
        ),
        (
            "[Warning before a run diverges](docs/results.md#divergence)",
            alarm("watch"),
            f"An alarm on the loss: {alarm('Loss, smoothed rise')}",
        ),
        (
            "[Finding a nearly best learning rate](docs/results.md#learning-rate)",
            "{}; {} with the same warm-up as the other tool".format(
                *map(near_best, ("find_lr", "find_lr, with the sweep's warm-up"))
            ),
            f"torch-lr-finder: {near_best('torch-lr-finder, steepest fall')}",
        ),
        (
            "[The NTK](docs/results.md#kernels) of 100 ReLU layers, after the first call",
            cell("kernels speed", "ReLU, depth 100", "skipscope"),
            f"neural-tangents: {cell('kernels speed', 'ReLU, depth 100', 'neural-tangents')}",
        ),
    ]
    return "".join(
        f"| {' | '.join(row)} |\n" for row in [("Task", "skipscope", "Others"), ["---"] * 3, *rows]
    )


def write_headlines():
    table = headlines(PAGE.read_text(encoding="utf-8"))
    write_text(README, TABLE.sub(lambda _: table, README.read_text(encoding="utf-8")))


if __name__ == "__main__":
    write_headlines()
