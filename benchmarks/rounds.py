"""The Python in a round, beside a released version's. The kernels are stubbed, and the two take turns."""

from statistics import median

from benchmarks.common import SMALL, Options, Result
from benchmarks.peers.worker import open_script

_CASES = {"plain": (1, "off"), "drafted": (1, "auto"), "32 plain": (32, "off"), "32 drafted": (32, "auto")}
_REPEATS = 7


def measure(options: Options) -> Result:
    if options.release is None:
        raise SystemExit("this section needs --release, the Python of an environment that has one installed")
    script = "rounds_worker.py", SMALL
    with open_script(*script, options.release) as release, open_script(*script, None) as today:
        workers = {"release": release, "today": today}
        result: Result = {}
        for case, job in _CASES.items():
            runs: dict[str, list[dict[str, float]]] = {name: [] for name in workers}
            for repeat in range(_REPEATS):
                for name in list(workers)[:: -1 if repeat % 2 else 1]:
                    runs[name].append(workers[name](job))
            result[case] = {
                name: {key: median(run[key] for run in own) for key in own[0]} for name, own in runs.items()
            }
            result[case]["share"] = result[case]["today"]["ms"] / result[case]["release"]["ms"]
        return result
