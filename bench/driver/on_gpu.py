"""The parts for ranks that share a GPU."""

from collections.abc import Mapping
from statistics import geometric_mean

from .against_peers import OTHER_COLLECTIVES, lowest
from .alone import cliff_block, group_table, registered, sizes_and_halves
from .page import ABSENT, Block, Panel, Plot, Series, Target, microseconds, number, size_text, speed_up, table
from .samples import KIB, MIB, Contest, Samples
from .session import Session, Unavailable, Work

LAYOUTS = ("threads", "processes")
RIVALS = ("NCCL", "NCCL, windows")
LARGE = 256 * MIB


def on_gpu(session: Session, subject: str, layout: str, work: Work, path: str = "auto") -> Samples:
    flags = ["--subject", subject, "--as", layout]
    if subject in ("rival", "windows"):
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
            for contest in samples.contests:
                floor = least_copies(contest.collective, ranks) * samples.figure("copy")
                for kind in contest.seconds:
                    call = f"`{contest.collective}`" + ("" if kind == "float" else f" in {kind}")
                    shares[call] = 100 * floor / contest.time(kind)
                    column[f"{call}, {size_text(size)} (us)"] = (
                        f"{microseconds(contest.time(kind))} ({shares[call]:.0f}%)"
                    )
            worst = min(shares, key=shares.__getitem__)
            wanted = 95 if layout == "threads" else 90
            targets.append(Target(f"{title}, lowest share of the memory floor", wanted, shares[worst], "%", worst))

            start = on_gpu(session, "start", layout, Work(ranks, [KIB, size], 0))
            column["Init (ms)"] = number(1e3 * start.figure("init"))
            for name in sorted(start.figures.keys() - {"init"}):
                column[f"{name.capitalize()} a rank (MiB)"] = number(start.figure(name) / MIB)
            if layout == "processes":
                (contest,) = on_gpu(session, "switching", layout, Work(ranks, [KIB], 5, passes=9)).contests
                column["1 KiB between kernels (us)"] = microseconds(contest.time("Tutti"))
                column["The switching floor (us)"] = microseconds(contest.time("floor"))
                what = f"{title}, 1 KiB between kernels, of the switching floor"
                targets.append(Target(what, 115, 100 * contest.ratio("Tutti", "floor"), "%", at_most=True))
    subjects = dict.fromkeys(subject for column in columns.values() for subject in column)
    rows = ((subject, *(column.get(subject, ABSENT) for column in columns.values())) for subject in subjects)
    caption = f"1 {samples.facts['device']}, whose copies read and write {number(max(rates) / 1e9)} GB/s."
    return Block(caption, targets, [table(("", *columns), rows)])


def over_best(contests: list[Contest]) -> dict[int, float]:
    return {contest.size: min(contest.ratio(rival, "Tutti") for rival in RIVALS) for contest in contests}


def add_contests(block: Block, title: str, contests: list[Contest], speed_ups: Mapping[str, dict[int, float]]) -> Panel:
    names = list(contests[0].seconds)
    rows = (
        (
            size_text(each.size),
            *(microseconds(each.time(name)) for name in names),
            *(speed_up(column[each.size]) for column in speed_ups.values()),
        )
        for each in contests
    )
    block.details[f"Every size at {title}"] = table(("Size", *(f"{name} (us)" for name in names), *speed_ups), rows)
    lines = [
        Series(name, int(name in RIVALS), {each.size: each.time(name) for each in contests}, dashed="windows" in name)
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
            contests = on_gpu(session, "rival", layout, Work(ranks, sizes, 15, passes=5)).contests
            speed_ups = over_best(contests)
            if layout == "threads":
                mean = geometric_mean(contest.ratio("NCCL", "Tutti") for contest in contests)
                block.targets.append(lowest(f"{title}, over NCCL's best", 1, speed_ups))
                block.targets.append(Target(f"{title}, over NCCL's ordinary buffers, geometric mean", 2, mean))
            elif KIB in speed_ups:
                block.targets.append(Target(f"{title}, 1 KiB, over NCCL's best", 100, speed_ups[KIB]))
            panels.append(add_contests(block, title, contests, {"Speed-up": speed_ups}))

    # Between GPUs only a window can be read where it lies, so each kind of buffer meets its like.
    title = "2 threads, the path for a GPU each"
    samples = on_gpu(session, "windows", "threads", Work(2, session.sizes(KIB, LARGE), 15, passes=5), "peer")
    likes = {
        kind: {each.size: each.ratio(f"NCCL{suffix}", f"Tutti{suffix}") for each in samples.contests}
        for kind, suffix in (("ordinary buffers", ""), ("windows", ", windows"))
    }
    block.targets += (lowest(f"{title}, on {kind}", 1, speed_ups) for kind, speed_ups in likes.items())
    add_contests(block, title, samples.contests, {f"Speed-up, {kind}": likes[kind] for kind in likes})
    block.caption = f"1 {samples.facts['device']}, against {samples.facts['version']}."
    block.plot = Plot("Time of an all-reduce among ranks that share a GPU, by size", block.caption, 3, panels)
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
