"""The modes on eight simulated workers, one of which is five times as slow as the others."""

from dataclasses import replace

from drawing import arguments, compare

from parameter_server import Async, LocalSGD, Sync
from workers import digits, sweep

if __name__ == "__main__":
    run_dir, figure = arguments("stragglers", __doc__)
    modes = [Sync(), Async(), Async(max_staleness=16), Async(16, damping=1.5), LocalSGD(8)]
    rows = sweep(
        replace(digits.job(lr=0.002), micro_batches=8, epochs=16, validate_every=24),
        {"mode": modes, "seed": range(3)},
        run_dir=run_dir,
        simulate=True,
        workers=8,
        stragglers={0: 5},
        progress=False,
    )
    compare(rows, "seconds", figure)
