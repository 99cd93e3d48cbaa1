;; Reads two 64-bit numbers, x and n. Multiplies x by a constant n times, scattering it over a
;; table in the second page, and writes the last x.
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 2)
  (func (export "_start") (local $x i64) (local $n i64)
    (i32.store (i32.const 0) (i32.const 16))
    (i32.store (i32.const 4) (i32.const 16))
    (drop (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8)))
    (local.set $x (i64.load (i32.const 16)))
    (local.set $n (i64.load (i32.const 24)))
    (loop $next
      (local.set $x (i64.mul (local.get $x) (i64.const 6364136223846793005)))
      (i32.store8 offset=65536
        (i32.wrap_i64 (i64.shr_u (local.get $x) (i64.const 50)))
        (i32.wrap_i64 (local.get $n)))
      (local.set $n (i64.sub (local.get $n) (i64.const 1)))
      (br_if $next (i64.ne (local.get $n) (i64.const 0))))
    (i64.store (i32.const 16) (local.get $x))
    (i32.store (i32.const 4) (i32.const 8))
    (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))))
