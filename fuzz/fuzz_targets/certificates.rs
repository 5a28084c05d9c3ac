#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ikeep_fuzz::certificates::run(data));
