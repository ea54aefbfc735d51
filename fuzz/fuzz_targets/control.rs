#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = multitrans_fuzz::control(input));
