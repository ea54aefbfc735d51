#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    multitrans_fuzz::control(input);
});
