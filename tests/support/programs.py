"""Small programs and plans for jobs on a real mesh."""

from tests.support.cli import ECHO

SPIN = b'(module (memory (export "memory") 1) (func (export "_start") (loop (br 0))))'
TRAP = b'(module (memory (export "memory") 1) (func (export "_start") unreachable))'

# Echoes up to 4 KiB, but spins if its input starts with "L" and traps if it starts with "T".
MOODY = (
    b"""(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  (func (export "_start")
    (i32.store (i32.const 0) (i32.const 16))
    (i32.store (i32.const 4) (i32.const 4096))
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 4)))
    (if (i32.eq (i32.load8_u (i32.const 16)) (i32.const 76)) (then (loop %s (br 0))))
    (if (i32.eq (i32.load8_u (i32.const 16)) (i32.const 84)) (then unreachable))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))"""
    % (
        b"(drop (i32.const 0))" * 50  # burns fuel quickly
    )
)

# Writes "hi" to /out/a.txt.
WRITER = b"""(module
  (import "wasi_snapshot_preview1" "path_open"
    (func $open (param i32 i32 i32 i32 i32 i64 i64 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  (data (i32.const 0) "\\10\\00\\00\\00\\02\\00\\00\\00")
  (data (i32.const 16) "hiout/a.txt")
  (func (export "_start")
    (drop (call $open (i32.const 3) (i32.const 0) (i32.const 18) (i32.const 9) (i32.const 1)
                      (i64.const 64) (i64.const 0) (i32.const 0) (i32.const 32)))
    (drop (call $write (i32.load (i32.const 32)) (i32.const 0) (i32.const 1) (i32.const 8)))))"""


def ask(**arguments):
    return {"action": "sub_ask", "input": arguments}


def wasm_child(module=None, **arguments):
    return ask(executor="wasm", module=(module or ECHO.read_bytes()).decode(), **arguments)


def finish(answer):
    return {"action": "finish", "input": {"answer": answer}}


def chain(depth, leaf):
    """A plan whose one child has one child, and so on, down to `leaf` at that depth."""
    call = leaf if depth == 1 else ask(task="Pass it on.", plan=chain(depth - 1, leaf))
    return [call, finish("{{1.output}}")]
