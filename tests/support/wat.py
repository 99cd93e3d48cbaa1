"""Small WASM programs for tests, and modules that are hard on a compiler."""

from askmesh.executors.wasm.wasi.calls import calls


def program(body, *, extra="", pages=1):
    """A command with the WASI calls that it names, and `$print`, which writes out memory."""
    imports = "".join(
        f'(import "wasi_snapshot_preview1" "{name}" (func ${name} (param '
        + " ".join("i32" if code == "I" else "i64" for code in call.formats)
        + (") (result i32)))" if call.returns else ")))")
        for name, call in calls().items()
        if f"${name}" in f"{body} {extra} $fd_write"
    )
    return f"""(module {imports} (memory (export "memory") {pages}) {extra}
      (func $write (param $fd i32) (param $at i32) (param $size i32)
        (i32.store (i32.const 0) (local.get $at))
        (i32.store (i32.const 4) (local.get $size))
        (drop (call $fd_write (local.get $fd) (i32.const 0) (i32.const 1) (i32.const 8))))
      (func $print (param i32 i32) (call $write (i32.const 1) (local.get 0) (local.get 1)))
      (func $main (export "_start") (local $i i32) {body}))"""


def wasi(name, *values):
    """A call whose result is dropped. Each value is a number or an expression."""
    call = calls()[name]
    operands = " ".join(
        value if isinstance(value, str) else f"(i{32 if code == 'I' else 64}.const {value})"
        for code, value in zip(call.formats, values, strict=True)
    )
    return f"(drop (call ${name} {operands}))" if call.returns else f"(call ${name} {operands})"


def show(at, size):
    return f"(call $print (i32.const {at}) (i32.const {size}))"


def repeat(times, body=""):
    step = "(local.tee $i (i32.add (local.get $i) (i32.const 1)))"
    return f"(loop {body} (br_if 0 (i32.lt_u {step} (i32.const {times}))))"


def forever(body=""):
    return f"(loop {body} (br 0))"


def compiler_bomb(variables=3000, branches=3000):
    """Valid and small, but every variable must be tracked through every join."""
    numbers = range(1, variables + 1)
    joins = "(if (local.get 0) (then (br_if 0 (local.get 0))))" * branches
    uses = "".join(f"(local.set 0 (i32.add (local.get 0) (local.get {n})))" for n in numbers)
    return program(f"(local {'i32 ' * variables}) (loop {joins} {uses} (br_if 0 (local.get 0)))")
