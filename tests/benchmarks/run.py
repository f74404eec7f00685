"""Benchmark tastore beside its peers, and print Markdown tables of microseconds per element.

python tests/benchmarks/run.py
"""

import argparse
from functools import partial

import others
from elements import CASES, OPS, TARGETS, medians, random_values, time_store
from peers import STORES

SLOW_PEERS = ("h5py", "TensorStore", "zarr")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2f}"


def print_table(title, rows):
    columns = list(next(iter(rows.values())))
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(row[column] for column in columns)} |", flush=True)


def both_handles(numbers, op, form=figure):
    return " / ".join(form(numbers[key]) for key in numbers if key[1] == op)


def report_case(case, times):
    peer, targets = TARGETS[case]
    rows = {name: {op: both_handles(row, op) for op in targets} for name, row in times.items()}
    ratios = {key: value / times[peer][key] for key, value in times["tastore"].items()}
    rows[f"tastore ÷ {peer}"] = {op: both_handles(ratios, op, "{:.2f}".format) for op in targets}
    rows["target"] = {op: str(target) for op, target in targets.items()}
    print_table(f"{case}, {len(CASES[case]):,} of them (writing handle / fresh handle)", rows)
    for (handle, op), ratio in ratios.items():
        if ratio > targets[op]:
            print(f"MISSED: {op} on the {handle} handle takes {ratio:.2f} times {peer}'s time")
        for name in set(SLOW_PEERS) & set(times):
            if times[name][handle, op] < times["tastore"][handle, op]:
                print(f"MISSED: {op} on the {handle} handle is behind {name}")


def draw_chart(results, path):
    import matplotlib.pyplot as plt

    chart, axes = plt.subplots(1, 4, figsize=(11, 2.6), sharex=True, sharey=True, layout="tight")
    for axis, op in zip(axes, OPS, strict=True):
        key = ("writer" if op == "write" else "fresh", op)
        times = {name: row[key] for name, row in results["1 KiB"].items()}
        colours = ["#d1495b" if name == "tastore" else "#9aa5b1" for name in times]
        bars = axis.barh(list(times), list(times.values()), color=colours, log=True)
        axis.bar_label(bars, list(map(figure, times.values())), padding=2, fontsize=9)
        axis.set(title=op, xlim=(0.1, 10_000), xlabel="µs per 1 KiB element")
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    chart.savefig(path, dpi=110)


def main():
    extras = {measure.__name__: measure for measure in others.ALL}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*CASES, *extras], default=[*CASES, *extras])
    parser.add_argument("--stores", nargs="+", default=[kind.name for kind in STORES])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--directory", help="where the stores go; not a tmpfs")
    parser.add_argument("--chart", help="an image file for the 1 KiB case")
    args = parser.parse_args()

    results = {}
    for name in args.only:
        if name in CASES:
            values = random_values(CASES[name])
            kinds = [kind for kind in STORES if kind.name in args.stores]
            runs = {kind.name: partial(time_store, kind, values, args.directory) for kind in kinds}
            results[name] = medians(runs, args.rounds)
            report_case(name, results[name])
        else:
            rows = extras[name](args.directory, args.rounds)
            cells = {row: {op: figure(value) for op, value in rows[row].items()} for row in rows}
            print_table(extras[name].__doc__, cells)
    if args.chart:
        draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
