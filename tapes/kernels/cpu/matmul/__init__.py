"""The float32 matrix product, written with `tapes.devices.emitter`.

No BLAS gives the same bits on every processor and for any number of threads. Here the shape alone
fixes the order of each sum: the depth is cut into blocks, a block's terms are added in order with
FMA, and the blocks' sums are added in order to the addend (`vectors` has another order). The vector
width, the layouts and the threads decide only which elements are computed together.

From the inside out: `tiles` keeps sums in registers, `packing` lays operands out for it, `blocks`
fits them to the caches, and `vectors` takes the shapes that are too thin for a tile. `stacks` reads
NumPy's arrays, `cutting` and `spread` share the work out, and `library` compiles and calls it all.
"""
