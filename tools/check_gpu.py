"""Run every notebook on the GPU, hold its results to the CPU's, and time it. `make test-gpu` calls this.

python tools/check_gpu.py [NOTEBOOK ...]

Each notebook runs at `smoke` on both devices, and every claim must agree. Then each runs at `quick` on the GPU, for as
long as the ten minutes allow. The timings go to timings.md, in a new folder in results/runs. Nothing is downloaded.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from fslkit import _files
from fslkit.runs import execute, layout, machine, notebooks

SECONDS = 600
# Rounding differs between devices. It moves an error by a small share, and turns a few answers that were near a tie.
RELATIVE_TOLERANCE = 0.02
TOLERANCE_IN_POINTS = 2.0
OFFLINE = {"FSLKIT_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}
WHOLE_FLOATS = {"NVIDIA_TF32_OVERRIDE": "0"}  # or recent GPUs convolve with 10 bits of precision


def run(source, profile, device, root, environment):
    """The record of a finished run. A notebook that fails raises RuntimeError."""
    root = root / f"{profile}-{device}"
    folder, values = root / notebooks.run_name(source), {"profile": profile, "device": device, "out": str(root)}
    if error := execute.execute(source, values, folder, environment=OFFLINE | environment):
        raise RuntimeError(f"{source.stem} failed on {device}, at {profile}. {error}")
    return layout.read_record(folder)


def disagreements(on_cpu, on_gpu):
    """A line for each claim that the two runs do not agree on. A score that is missing or not finite never agrees."""
    for name in sorted(on_cpu.keys() | on_gpu.keys()):
        expected, found = (claims.get(name, {}).get("measured") for claims in (on_cpu, on_gpu))
        if expected is None or found is None or abs(found - expected) > tolerance(on_cpu[name]):
            yield f"{name} is {expected} on the CPU, and {found} on the GPU."


def tolerance(claim):
    return TOLERANCE_IN_POINTS if claim["unit"] in ("%", "points") else RELATIVE_TOLERANCE * abs(claim["measured"])


def check(sources, gpu, root, seconds=SECONDS):
    """Writes timings.md in `root`, and returns a line for each fault."""
    deadline, faults, rows = time.monotonic() + seconds, [], {}
    for source in sources:
        print(f"Comparing {source.stem}", flush=True)
        try:
            on_cpu = run(source, "smoke", "cpu", root / "reference", {})
            on_gpu = run(source, "smoke", gpu, root, WHOLE_FLOATS)
        except RuntimeError as error:
            faults.append(str(error))
            continue
        faults += disagreements(on_cpu["claims"], on_gpu["claims"])
        rows[source] = {
            "Notebook": source.stem,
            "Device": on_gpu["device"],
            "smoke on the CPU, s": on_cpu["seconds"],
            "smoke, s": on_gpu["seconds"],
            "quick, s": "no time left",
        }
    for source, row in rows.items():
        seconds_on_a_cpu = notebooks.metadata(source).get("seconds", {}).get("quick", 0)
        if time.monotonic() + seconds_on_a_cpu < deadline:
            print(f"Timing {source.stem}", flush=True)
            try:
                record = run(source, "quick", gpu, root, {})
                row |= {"quick, s": record["seconds"], "of which in loops, s": sum(record["loop_seconds"].values())}
            except RuntimeError as error:
                faults.append(str(error))
                row["quick, s"] = "failed"
    _files.write_text(root / "timings.md", pd.DataFrame(rows.values()).fillna("").to_markdown(index=False) + "\n")
    return faults


def main(names):
    gpu = machine.choose_device("auto").type
    if gpu == "cpu":
        sys.exit("There is no GPU here: torch finds neither CUDA nor MPS. Nothing was tested.")
    _files.make_folder(_files.runs_folder())
    root = Path(tempfile.mkdtemp(prefix="test-gpu-", dir=_files.runs_folder()))
    faults = check([notebooks.find(name) for name in names or notebooks.in_reading_order()], gpu, root)
    print(f"\n{(root / 'timings.md').read_text(encoding='utf-8')}\nTimings: {_files.short(root / 'timings.md')}")
    if faults:
        sys.exit(os.linesep.join(faults))
    print("Every notebook ran on the GPU, and agrees with the CPU.")


if __name__ == "__main__":
    main(sys.argv[1:])
