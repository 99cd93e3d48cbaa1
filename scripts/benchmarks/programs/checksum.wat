;; Writes the sum of the 64-bit words on standard input.
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 2)
  (func (export "_start") (local $sum i64) (local $left i32)
    (i32.store (i32.const 0) (i32.const 65536))
    (i32.store (i32.const 4) (i32.const 65536))
    (loop $chunks
      (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)))
      (if (local.tee $left (i32.load (i32.const 8)))
        (then
          (loop $words
            (local.set $left (i32.sub (local.get $left) (i32.const 8)))
            (local.set $sum (i64.add (local.get $sum) (i64.load offset=65536 (local.get $left))))
            (br_if $words (local.get $left)))
          (br $chunks))))
    (i64.store (i32.const 65536) (local.get $sum))
    (i32.store (i32.const 4) (i32.const 8))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))
