"""The parts for ranks that share a GPU."""

from collections.abc import Mapping
from statistics import geometric_mean

from .against_peers import OTHER_COLLECTIVES, lowest
from .alone import cliff_block, group_table, registered, sizes_and_halves
from .page import ABSENT, Block, Panel, Plot, Series, Target, microseconds, number, size_text, speed_up, table
from .samples import KIB, MIB, Comparison, Samples
from .session import Session, Unavailable, Work

LAYOUTS = ("threads", "processes")
BASELINES = ("NCCL", "NCCL, windows")
LARGE = 256 * MIB


def on_gpu(session: Session, subject: str, layout: str, work: Work, path: str = "auto") -> Samples:
    flags = ["--subject", subject, "--as", layout]
    if subject in ("baseline", "windows", "hosts-baseline"):
        flags += ("--against", str(session.against))
    label = f"{work.ranks} {layout}, {subject}" + ("" if path == "auto" else f", {path} path")
    return session.measure(label, "gpu", work, flags, variables={"TUTTI_GPU_PATH": path})


def least_copies(collective: str, ranks: int) -> float:
    """The fewest bytes that all ranks together read and write, in copies of the call's size."""
    if collective in ("gather", "scatter"):
        return 1
    if collective in ("all_gather", "reduce_scatter", "reduce"):
        return (ranks + 1) / 2
    return ranks / 2 if collective == "broadcast" else ranks


def floors(session: Session) -> Block:
    """every collective against its memory floor, the floor of switching processes, and start-up"""
    names = session.collectives(("all_reduce", *OTHER_COLLECTIVES))
    targets, rates = [], []
    columns: dict[str, dict[str, str]] = {}
    for layout in LAYOUTS:
        for ranks in session.ranks(2, 4, 8):
            title = f"{ranks} {layout}"
            size = session.most_bytes or LARGE
            samples = on_gpu(session, "copying", layout, Work(ranks, [size], 10, names, passes=5))
            rates.append(2 * size / samples.figure("copy"))
            column = columns[title] = {}
            shares = {}
            for comparison in samples.comparisons:
                floor = least_copies(comparison.collective, ranks) * samples.figure("copy")
                for kind in comparison.seconds:
                    call = f"`{comparison.collective}`" + ("" if kind == "float" else f" in {kind}")
                    shares[call] = 100 * floor / comparison.time(kind)
                    column[f"{call}, {size_text(size)} (us)"] = (
                        f"{microseconds(comparison.time(kind))} ({shares[call]:.0f}%)"
                    )
            worst = min(shares, key=shares.__getitem__)
            wanted = 95 if layout == "threads" else 90
            targets.append(Target(f"{title}, lowest share of the memory floor", wanted, shares[worst], "%", worst))

            start = on_gpu(session, "start", layout, Work(ranks, [KIB, size], 0))
            column["Init (ms)"] = number(1e3 * start.figure("init"))
            for name in sorted(start.figures.keys() - {"init"}):
                column[f"{name.capitalize()} a rank (MiB)"] = number(start.figure(name) / MIB)
            if layout == "processes":
                (comparison,) = on_gpu(session, "switching", layout, Work(ranks, [KIB], 5, passes=9)).comparisons
                column["1 KiB between kernels (us)"] = microseconds(comparison.time("Tutti"))
                column["The switching floor (us)"] = microseconds(comparison.time("floor"))
                what = f"{title}, 1 KiB between kernels, of the switching floor"
                targets.append(Target(what, 115, 100 * comparison.ratio("Tutti", "floor"), "%", at_most=True))
    subjects = dict.fromkeys(subject for column in columns.values() for subject in column)
    rows = ((subject, *(column.get(subject, ABSENT) for column in columns.values())) for subject in subjects)
    caption = f"1 {samples.facts['device']}, whose copies read and write {number(max(rates) / 1e9)} GB/s."
    return Block(caption, targets, [table(("", *columns), rows)])


def over_best(comparisons: list[Comparison]) -> dict[int, float]:
    return {
        comparison.size: min(comparison.ratio(baseline, "Tutti") for baseline in BASELINES)
        for comparison in comparisons
    }


def add_comparisons(
    block: Block, title: str, comparisons: list[Comparison], speed_ups: Mapping[str, dict[int, float]]
) -> Panel:
    names = list(comparisons[0].seconds)
    rows = (
        (
            size_text(each.size),
            *(microseconds(each.time(name)) for name in names),
            *(speed_up(column[each.size]) for column in speed_ups.values()),
        )
        for each in comparisons
    )
    block.details[f"Every size at {title}"] = table(("Size", *(f"{name} (us)" for name in names), *speed_ups), rows)
    lines = [
        Series(
            name, int(name in BASELINES), {each.size: each.time(name) for each in comparisons}, dashed="windows" in name
        )
        for name in names
    ]
    return Panel(title, "seconds", lines)


def nccl(session: Session) -> Block:
    """all-reduce against NCCL, with its symmetric windows too; needs --against"""
    if not session.against:
        raise Unavailable("it needs a GPU, and --against with NCCL 2.32 or later")
    block = Block("")
    panels = []
    for layout in LAYOUTS:
        for ranks in session.ranks(2, 4, 8):
            title = f"{ranks} {layout}"
            sizes = session.sizes(KIB, LARGE, 2 if layout == "threads" else 64)
            samples = on_gpu(session, "baseline", layout, Work(ranks, sizes, 15, passes=5))
            comparisons = samples.comparisons
            speed_ups = over_best(comparisons)
            if layout == "threads":
                mean = geometric_mean(comparison.ratio("NCCL", "Tutti") for comparison in comparisons)
                block.targets.append(lowest(f"{title}, over NCCL's best", 1, speed_ups))
                block.targets.append(Target(f"{title}, over NCCL's ordinary buffers, geometric mean", 2, mean))
            elif KIB in speed_ups:
                block.targets.append(Target(f"{title}, 1 KiB, over NCCL's best", 100, speed_ups[KIB]))
            panels.append(add_comparisons(block, title, comparisons, {"Speed-up": speed_ups}))
    block.caption = f"1 {samples.facts['device']}, against {samples.facts['version']}."
    block.plot = Plot("Time of an all-reduce among ranks that share a GPU, by size", block.caption, 3, panels)
    return block


def gpu_each(session: Session) -> Block:
    """the path for a GPU each, forced on threads that share one, against NCCL; needs --against"""
    if not session.against:
        raise Unavailable("it needs a GPU, and --against with NCCL 2.32 or later")
    block = Block("")
    for ranks in session.ranks(2, 4):
        title = f"{ranks} threads"
        samples = on_gpu(session, "windows", "threads", Work(ranks, session.sizes(KIB, LARGE), 8, passes=3), "peer")
        # Between GPUs only a window can be used where it lies, so each kind of buffer is compared with its like.
        likes = {
            kind: {each.size: each.ratio(f"NCCL{suffix}", f"Tutti{suffix}") for each in samples.comparisons}
            for kind, suffix in (("ordinary buffers", ""), ("windows", ", windows"))
        }
        for kind, speed_ups in likes.items():
            block.targets.append(lowest(f"{title}, {kind}", 1, speed_ups))
            block.targets.append(Target(f"{title}, {kind}, geometric mean", 1, geometric_mean(speed_ups.values())))
        add_comparisons(block, title, samples.comparisons, {f"Speed-up, {kind}": likes[kind] for kind in likes})
    block.caption = f"1 {samples.facts['device']}, against {samples.facts['version']}."
    return block


def hosts(session: Session) -> Block:
    """processes on two pretend hosts, against two CPU ranks and, with --against, NCCL over its sockets"""
    names = session.collectives(("all_reduce", "all_gather", "reduce_scatter"))
    block = Block("")
    rows = []
    for ranks in session.ranks(2, 4, 8):
        title = f"2 hosts of {ranks // 2}"
        samples = on_gpu(session, "hosts", "processes", Work(ranks, session.sizes(LARGE, LARGE), 0, names))
        block.caption = f"1 {samples.facts['device']} and loopback TCP."
        comparisons = [(each, "CPU ranks") for each in samples.comparisons]
        if most := {2: 1.15, 4: 0.75, 8: 0.5}.get(ranks):
            worst = max(samples.comparisons, key=lambda each: each.ratio("Tutti", "CPU ranks"))
            what = f"{title}, {size_text(worst.size)}, longest time over the CPU ranks'"
            share = worst.ratio("Tutti", "CPU ranks")
            block.targets.append(Target(what, most, share, where=f"`{worst.collective}`", at_most=True))
        if session.against:
            samples = on_gpu(session, "hosts-baseline", "processes", Work(ranks, [64 * MIB], 0))
            block.caption = f"1 {samples.facts['device']} and loopback TCP, against {samples.facts['version']}."
            (with_nccl,) = samples.comparisons
            comparisons.append((with_nccl, "NCCL"))
            block.targets.append(Target(f"{title}, 64 MiB, over NCCL", 2, with_nccl.ratio("NCCL", "Tutti")))
        for each, peer in comparisons:
            ours, theirs = (number(1e3 * each.time(name)) for name in ("Tutti", peer))
            rows.append((title, f"`{each.collective}`", size_text(each.size), ours, peer, theirs))
    block.tables.append(table(("", "Call", "Size", "Tutti (ms)", "Beside", "Their time (ms)"), rows))
    return block


def group(session: Session) -> Block:
    """1000 small calls in one group, and one by one, on a GPU"""
    names = session.collectives(("all_reduce", "all_gather"))
    sizes = session.sizes(128, 128)
    results = {
        f"{ranks} {layout}": on_gpu(session, "group", layout, Work(ranks, sizes, 3, names, passes=3))
        for layout in LAYOUTS
        for ranks in session.ranks(2, 4)
    }
    samples = on_gpu(session, "group", "threads", Work(2, sizes, 3, names, passes=3), "peer")
    results["2 threads, the path for a GPU each"] = samples
    return Block(f"1 {samples.facts['device']}.", tables=[group_table(results)])


def cliffs(session: Session) -> Block:
    """the worst step in time between neighbouring sizes, on a GPU"""
    sizes = sizes_and_halves(session, KIB, 64 * MIB)
    names = session.collectives(("all_reduce", "all_gather", "reduce_scatter"))
    results = {
        f"{ranks} {layout}": on_gpu(session, "sizes", layout, Work(ranks, sizes, 10, names, passes=3))
        for layout in LAYOUTS
        for ranks in session.ranks(4)
    }
    return cliff_block(f"1 {next(iter(results.values())).facts['device']}", sizes, names, results)


def memory(session: Session) -> Block:
    """what registered buffers and windows gain on a GPU"""
    return registered(session, "gpu", session.ranks(4), session.sizes(64 * KIB, LARGE, 16))
