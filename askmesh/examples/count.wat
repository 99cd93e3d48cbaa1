;; Prints the number of words on standard input. Words are separated by ASCII whitespace.
;; Memory: the iovec at 0, the byte count at 8, the digits below 40, the buffer from 64.
(module
  (import "wasi_snapshot_preview1" "fd_read" (func $read (param i32 i32 i32 i32) (result i32)))
  (import "wasi_snapshot_preview1" "fd_write" (func $write (param i32 i32 i32 i32) (result i32)))
  (memory (export "memory") 1)

  ;; Fills the buffer, and returns where the bytes end.
  (func $fill (result i32)
    (i32.store (i32.const 0) (i32.const 64))
    (i32.store (i32.const 4) (i32.const 65472))
    (if (call $read (i32.const 0) (i32.const 0) (i32.const 1) (i32.const 8))
      (then unreachable))
    (i32.add (i32.const 64) (i32.load (i32.const 8))))

  (func $print (param $number i64)
    (local $at i32)
    (local.set $at (i32.const 39))
    (i32.store8 (local.get $at) (i32.const 10))
    (loop $digits
      (local.set $at (i32.sub (local.get $at) (i32.const 1)))
      (i64.store8 (local.get $at)
        (i64.add (i64.const 48) (i64.rem_u (local.get $number) (i64.const 10))))
      (local.set $number (i64.div_u (local.get $number) (i64.const 10)))
      (br_if $digits (i64.ne (local.get $number) (i64.const 0))))
    (i32.store (i32.const 0) (local.get $at))
    (i32.store (i32.const 4) (i32.sub (i32.const 40) (local.get $at)))
    (if (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8))
      (then unreachable)))

  (func (export "_start")
    (local $words i64) (local $at i32) (local $end i32)
    (local $byte i32) (local $letter i32) (local $in_word i32)
    (loop $chunks
      (local.set $at (i32.const 64))
      (local.set $end (call $fill))
      (if (i32.lt_u (local.get $at) (local.get $end))
        (then
          (loop $bytes
            (local.set $byte (i32.load8_u (local.get $at)))
            ;; Whitespace is the space, and the bytes from tab (9) to carriage return (13).
            (local.set $letter
              (i32.and
                (i32.ne (local.get $byte) (i32.const 32))
                (i32.gt_u (i32.sub (local.get $byte) (i32.const 9)) (i32.const 4))))
            (local.set $words
              (i64.add (local.get $words)
                (i64.extend_i32_u (i32.gt_u (local.get $letter) (local.get $in_word)))))
            (local.set $in_word (local.get $letter))
            (local.set $at (i32.add (local.get $at) (i32.const 1)))
            (br_if $bytes (i32.lt_u (local.get $at) (local.get $end))))
          (br $chunks))))
    (call $print (local.get $words))))
