"""`parallel_for`, a loop that kernels spread over threads. It imports Numba, so import it late.

Numba's own `prange` takes tens of microseconds to wake its threads, unless OpenMP or TBB happens
to be installed, and aborts after a fork or on concurrent use. Here a helper spins on a word of its
own for about a millisecond, and then sleeps on a pipe. The caller runs any range that its helper
has not taken yet, so it never waits for a thread that is asleep or has no CPU.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tapes.devices.jit import inlined, kernel
from tapes.devices.simd import Address, Count, instruction
from tapes.devices.threads import (
    ARGUMENTS,
    ASLEEP,
    FAILED,
    FIRST,
    FUNCTION,
    IDLE,
    IN_USE,
    LAST,
    MUST_STOP,
    POSTED,
    READ_END,
    SLOT_WORDS,
    STATE,
    TAKEN,
    THREADS,
    WRITE_END,
    pool,
)

_SYMBOL = "tapefleet_thread_slots"  # cached code finds the slots by name, as their address varies
_HAS_PAUSE = binding.get_process_triple().startswith("x86_64")  # which takes some 30 ns
_SPINS, _SPINS_A_YIELD = (1 << 15, 1 << 7) if _HAS_PAUSE else (1 << 19, 1 << 11)

_WORD = ir.IntType(64)
_TASK = ir.FunctionType(_WORD, [_WORD] * 3)  # (arguments, first, last) to Numba's status
_read = types.ExternalFunction("read", types.intp(types.intc, types.intp, types.intp))
_write = types.ExternalFunction("write", types.intp(types.intc, types.intp, types.intp))
_yield = types.ExternalFunction("sched_yield", types.intc())


@instruction(Address(Count, Count))
def _word(builder: Any, slot: Any, field: Any) -> Any:
    """The address of a word of the pool."""
    slots = builder.module.globals.get(_SYMBOL) or ir.GlobalVariable(builder.module, _WORD, _SYMBOL)
    index = builder.add(builder.mul(slot, _WORD(SLOT_WORDS)), field)
    return builder.add(builder.ptrtoint(slots, _WORD), builder.mul(index, _WORD(8)))


@instruction(types.int64(Address))
def _load(builder: Any, address: Any) -> Any:
    return builder.load_atomic(builder.inttoptr(address, _WORD.as_pointer()), "acquire", 8)


@instruction(types.void(Address, types.int64))
def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, builder.inttoptr(address, _WORD.as_pointer()), "release", 8)


@instruction(types.boolean(Address, types.int64, types.int64))
def _swap_if(builder: Any, address: Any, old: Any, new: Any) -> Any:
    """Compare and swap. Returns whether the word held `old`."""
    pointer = builder.inttoptr(address, _WORD.as_pointer())
    return builder.extract_value(builder.cmpxchg(pointer, old, new, "seq_cst"), 1)


@instruction(types.int64(Address, Address, Count, Count))
def _run(builder: Any, task: Any, *operands: Any) -> Any:
    return builder.call(builder.inttoptr(task, _TASK.as_pointer()), operands)


@intrinsic  # type: ignore[untyped-decorator]
def _pause(_: Any) -> Any:
    """In a spinning loop, leave the core to the other hardware thread that may share it."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        if _HAS_PAUSE:
            kind = ir.FunctionType(ir.VoidType(), [])
            pause = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse2.pause")
            builder.call(pause, [])

    return types.void(), generate


@kernel(signature="void(int64)")
def _serve(slot: int) -> None:
    """A helper's life."""
    state, spins = _word(slot, STATE), 0
    while not _load(_word(slot, MUST_STOP)):
        spins += 1
        if _load(state) == POSTED and _swap_if(state, POSTED, TAKEN):
            task, arguments = _load(_word(slot, FUNCTION)), _load(_word(slot, ARGUMENTS))
            failed = _run(task, arguments, _load(_word(slot, FIRST)), _load(_word(slot, LAST)))
            _store(_word(slot, FAILED), failed)
            _store(state, IDLE)
            spins = 0
        elif spins > _SPINS and _swap_if(state, IDLE, ASLEEP):
            _read(_load(_word(slot, READ_END)), _word(slot, SLOT_WORDS - 1), 1)
            _swap_if(state, ASLEEP, IDLE)  # a signal may have woken it
            spins = 0
        elif spins % _SPINS_A_YIELD == 0:
            _yield()
        else:
            _pause()


@kernel(signature="int64(int64, int64, int64, int64)", no_cpython_wrapper=True)
def _spread(task: int, arguments: int, count: int, grain: int) -> int:
    """Run a task over `range(count)`. Returns nonzero if any part of it raised."""
    parts = min(_load(_word(0, THREADS)), count // max(grain, 1))
    if parts < 2 or not _swap_if(_word(0, IN_USE), 0, 1):  # nested, or in two Python threads
        return _run(task, arguments, 0, count) if count > 0 else 0
    for slot in range(1, parts):
        _store(_word(slot, FUNCTION), task)
        _store(_word(slot, ARGUMENTS), arguments)
        _store(_word(slot, FIRST), count * slot // parts)
        _store(_word(slot, LAST), count * (slot + 1) // parts)
        while not _swap_if(_word(slot, STATE), IDLE, POSTED):
            if _swap_if(_word(slot, STATE), ASLEEP, POSTED):
                _write(_load(_word(slot, WRITE_END)), _word(slot, FIRST), 1)  # any byte wakes it
                break
    failed: int = _run(task, arguments, 0, count // parts)
    for slot in range(1, parts):
        if _swap_if(_word(slot, STATE), POSTED, IDLE):
            failed |= _run(task, arguments, _load(_word(slot, FIRST)), _load(_word(slot, LAST)))
            continue
        spins = 0
        while _load(_word(slot, STATE)) == TAKEN:
            spins += 1
            _pause()
            if spins % _SPINS_A_YIELD == 0:
                _yield()
        failed |= _load(_word(slot, FAILED))
    _store(_word(0, IN_USE), 0)
    return failed


@inlined
def _spread_or_raise(task: int, arguments: int, count: int, grain: int) -> None:
    if _spread(task, arguments, count, grain):
        raise MemoryError("A kernel could not allocate its scratch space.")


@intrinsic  # type: ignore[untyped-decorator]
def parallel_for(typing: Any, body: Any, count: Any, grain: Any, arguments: Any) -> Any:
    """In a kernel, call `body(first, last, *arguments)` on ranges that tile `range(count)`.

    `body` is a kernel too, and `arguments` a tuple. No range is shorter than `grain`, unless it is
    the only one. Where the ranges are cut depends on the number of threads, so `body` must write
    each index's outputs from that index alone: threads split outputs, never a sum.
    """
    kinds = tuple(map(types.unliteral, arguments))
    inner = body.get_call_type(typing, (types.int64, types.int64, *kinds), {})
    outer = _spread_or_raise._numba_type_.get_call_type(typing, (types.int64,) * 4, {})

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        compiled = body.dispatcher.overloads[inner.args]
        context.add_linking_libs([compiled.library])
        packed = cgutils.alloca_once_value(builder, operands[3])

        task = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
        task.linkage = "internal"
        inside = ir.IRBuilder(task.append_basic_block())
        given = cgutils.unpack_tuple(
            inside, inside.load(inside.inttoptr(task.args[0], packed.type))
        )
        casts = zip(given, arguments, inner.args[2:], strict=True)
        values = [*task.args[1:], *(context.cast(inside, *cast) for cast in casts)]
        status, _ = context.call_internal_no_propagate(inside, compiled.fndesc, inner, values)
        inside.ret(inside.zext(status.is_error, _WORD))

        addresses = [builder.ptrtoint(each, _WORD) for each in (task, packed)]
        spread = context.get_function(_spread_or_raise._numba_type_, outer)
        spread(builder, [*addresses, *operands[1:3]])

    return types.void(body, types.int64, types.int64, arguments), generate


binding.add_symbol(_SYMBOL, pool.slots.ctypes.data)
pool.serve = _serve
pool.resize(pool.wanted)
